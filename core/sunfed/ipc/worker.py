"""Runs jobs in a child process, so that a service never holds torch and survives whatever training does to itself."""

import contextlib
import math
import queue
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path
from typing import IO, Any

import msgpack
from pydantic import TypeAdapter

from sunfed.config.task import Shard, WorkerConfig
from sunfed.protocol.jobs import Cost, Failed, ScanData, WorkerResult
from sunfed.records import Record
from sunfed.units import HOUR_S

COMMAND = (sys.executable, "-m", "sunfed.entrypoints.worker")
WARM_S = 180.0  # importing torch costs seconds, so the child outlives a pause between rounds
AFTER_SCAN_S = 15.0  # most surveys are followed by no work
# A job has hung when it takes no step for this long, plus a multiple of its planned time. The first step may have to
# wait for an engine to be built. A job that is only slow is left to the node, which has the meter and the deadline.
SILENT_S, SILENT_PLANS = 900.0, 2
UNPLANNED_S = 2 * HOUR_S
STOPPING_S = 60.0
DYING_S = 10.0  # a process that is stuck in a driver cannot be killed
STOP, STEP, GONE = "stop", "step", "gone"


class WorkerInit(Record):
    """The first thing that a child reads."""

    worker_config: WorkerConfig
    shard: Shard | None
    blobs: str


@cache
def _results() -> TypeAdapter[Record]:
    return TypeAdapter(WorkerResult)


class _Child:
    """Each pipe has a thread of its own, so that a child that hangs blocks nobody."""

    def __init__(self, news: "queue.SimpleQueue[Any]") -> None:
        self.process = subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.news, self.gone = news, False
        self.outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        for task, pipe in ((self._write, self.process.stdin), (self._read, self.process.stdout)):
            threading.Thread(target=task, args=(pipe,), name="worker", daemon=True).start()

    def close(self) -> None:
        self.process.kill()  # its files are written atomically
        self.outbox.put(b"")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(DYING_S)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # the reader reports the child's end
            while data := self.outbox.get():
                pipe.write(data)
                pipe.flush()

    def _read(self, pipe: Any) -> None:
        with pipe:
            for item in msgpack.Unpacker(pipe.raw):
                self.news.put(item)
        self.gone = True
        self.news.put(GONE)


class Worker:
    def __init__(self, worker_config: WorkerConfig, shard: Shard | None, blobs: Path) -> None:
        self._orders = WorkerInit(worker_config=worker_config, shard=shard, blobs=str(blobs))
        self._child: _Child | None = None
        self._lock = threading.RLock()
        self._retirement: threading.Timer | None = None
        self.expect(None)

    def expect(self, cost: Cost | None) -> None:
        """Say that a job is about to `run`. A `stop` from now on is meant for it."""
        self._silent_s = SILENT_S + SILENT_PLANS * cost.time_s if cost else UNPLANNED_S
        self._news: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(self, job: Record) -> Record:
        """Block until the job ends. A child that dies or hangs gives `Failed`."""
        with self._lock:
            self._keep_on()
            if not self._child or self._child.process.poll() is not None:
                self.close()
                self._child = _Child(self._news)
                self._child.outbox.put(self._orders.pack())
            child, child.news = self._child, self._news
        if child.gone:  # just now, and it may have said so to the job before
            child.news.put(GONE)
        child.outbox.put(job.pack())
        result = self._await(child)
        if isinstance(result, Failed) and result.cause not in ("input", "blob"):
            self.close()  # after such a fault, its memory and its GPU are not to be trusted
            return result
        with self._lock:
            self._retirement = threading.Timer(AFTER_SCAN_S if isinstance(job, ScanData) else WARM_S, self._retire)
            self._retirement.daemon = True
            self._retirement.start()
        return result

    def stop(self) -> None:
        """Ask the running job to end at its next step. It is killed if it does not."""
        self._news.put(STOP)

    def close(self) -> None:
        with self._lock:
            self._keep_on()
            child, self._child = self._child, None
            if child:
                child.close()

    def _await(self, child: _Child) -> Record:
        stop_by_s = math.inf
        while True:
            try:
                item = child.news.get(timeout=max(0.0, min(self._silent_s, stop_by_s - time.monotonic())))
            except queue.Empty:
                if stop_by_s < math.inf:
                    return Failed(reason=f"the worker did not stop within {STOPPING_S:.0f} s, and was killed")
                return Failed(reason=f"the worker hung for {self._silent_s:.0f} s, and was killed")
            if item == STOP:
                stop_by_s = min(stop_by_s, time.monotonic() + STOPPING_S)
                child.outbox.put(msgpack.packb(STOP))
            elif item == GONE:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.process.wait(DYING_S)
                return _death(child.process.returncode)
            elif item != STEP:
                return _results().validate_python(item)

    def _keep_on(self) -> None:
        if self._retirement:
            self._retirement.cancel()
            self._retirement = None

    def _retire(self) -> None:
        with self._lock:
            if self._retirement is threading.current_thread():
                self.close()


def _death(status: int | None) -> Failed:
    if status is None or status >= 0:
        return Failed(reason=f"the worker ended with status {status}; its log says why")
    if -status == signal.SIGKILL:
        return Failed(reason="the worker was killed, most likely because memory ran out")
    return Failed(reason=f"the worker crashed: {signal.strsignal(-status)}")
