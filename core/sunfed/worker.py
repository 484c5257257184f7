"""Runs jobs in a child process, so that a service never holds torch and survives whatever training does to itself."""

import contextlib
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

import msgpack
from pydantic import TypeAdapter

from sunfed.jobs import Failed, Survey, WorkerResult
from sunfed.records import Record
from sunfed.task import Shard, Workbench

WARM_S = 180.0  # importing torch costs seconds, so the child outlives a pause between rounds
AFTER_SURVEY_S = 15.0  # most surveys are followed by no work
STOP = "stop"


class Orders(Record):
    """The first thing that a child reads."""

    workbench: Workbench
    shard: Shard | None
    blobs: str


@cache
def _results() -> TypeAdapter[Record]:
    return TypeAdapter(WorkerResult)


class Worker:
    def __init__(self, workbench: Workbench, shard: Shard | None, blobs: Path) -> None:
        self._orders = Orders(workbench=workbench, shard=shard, blobs=str(blobs))
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()
        self._retirement: threading.Timer | None = None

    def run(self, job: Record) -> Record:
        """Block until the job ends. A child that dies gives `Failed`."""
        with self._lock:
            if self._retirement:
                self._retirement.cancel()
                self._retirement = None
            child = self._child if self._child and self._child.poll() is None else self._spawn()
            self._write(job.pack())
        assert child.stdout
        answer = next(msgpack.Unpacker(child.stdout), None)
        if answer is None:
            return Failed(reason=f"the worker ended with status {child.wait()}; its log says why")
        with self._lock:
            self._retirement = threading.Timer(AFTER_SURVEY_S if isinstance(job, Survey) else WARM_S, self._retire)
            self._retirement.daemon = True
            self._retirement.start()
        return _results().validate_python(answer)

    def stop(self) -> None:
        """Ask the running job to end at its next step."""
        self._write(msgpack.packb(STOP))

    def close(self) -> None:
        with self._lock:
            child, self._child = self._child, None
        if child:
            child.kill()  # its files are written atomically
            child.wait()
            for pipe in filter(None, (child.stdin, child.stdout)):
                pipe.close()

    def _retire(self) -> None:
        with self._lock:
            if self._retirement is threading.current_thread():
                self.close()

    def _spawn(self) -> "subprocess.Popen[bytes]":
        self.close()
        command = [sys.executable, "-m", "sunfed.worker_main"]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._write(self._orders.pack())
        return self._child

    def _write(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):  # `run` reports the child's end
            if self._child and self._child.stdin:
                self._child.stdin.write(data)
