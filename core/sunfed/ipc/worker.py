"""Runs jobs in a child process, so that a service never holds torch and survives whatever training does to itself."""

import math
import signal
import sys
import time
from functools import cache
from pathlib import Path

import msgpack
from pydantic import TypeAdapter

from sunfed.config.cost_table import AFTER_SCAN_S, WARM_S
from sunfed.config.task import Shard, WorkerConfig
from sunfed.ipc.child import Child, Exited, OnDemand
from sunfed.protocol.jobs import Cost, Failed, ScanData, WorkerResult
from sunfed.records import Record
from sunfed.units import HOUR_S

COMMAND = (sys.executable, "-m", "sunfed.entrypoints.worker")
# A job has hung when it takes no step for this long, plus a multiple of its planned time. The first step may have to
# wait for an engine to be built. A job that is only slow is left to the node, which has the meter and the deadline.
SILENT_S, SILENT_PLANS = 900.0, 2
UNPLANNED_S = 2 * HOUR_S
STOPPING_S = 60.0
POLL_S = 0.2  # the longest that a stop waits to be passed on
STOP, STEP = "stop", "step"


class WorkerInit(Record):
    """The first thing that a child reads."""

    worker_config: WorkerConfig
    shard: Shard | None
    blobs: str


@cache
def _results() -> TypeAdapter[Record]:
    return TypeAdapter(WorkerResult)


class Worker:
    def __init__(self, worker_config: WorkerConfig, shard: Shard | None, blobs: Path) -> None:
        self._process = OnDemand(WorkerInit(worker_config=worker_config, shard=shard, blobs=str(blobs)).pack())
        self.expect(None)

    def expect(self, cost: Cost | None) -> None:
        """Say that a job is about to `run`. A `stop` from now on is meant for it."""
        self._silent_s = SILENT_S + SILENT_PLANS * cost.time_s if cost else UNPLANNED_S
        self._stop_wanted = False

    def run(self, job: Record) -> Record:
        """Block until the job ends. A child that dies or hangs gives `Failed`."""
        with self._process.use(COMMAND, AFTER_SCAN_S if isinstance(job, ScanData) else WARM_S) as child:
            child.send(job.pack())
            result = self._await(child)
            if isinstance(result, Failed) and result.cause not in ("input", "blob"):
                self.close()  # after such a fault, its memory and its GPU are not to be trusted
        return result

    def stop(self) -> None:
        """Ask the running job to end at its next step. It is killed if it does not."""
        self._stop_wanted = True

    def close(self) -> None:
        self._process.close()

    def _await(self, child: Child) -> Record:
        heard_s, stop_by_s = time.monotonic(), math.inf
        while time.monotonic() < min(heard_s + self._silent_s, stop_by_s):
            if self._stop_wanted and stop_by_s == math.inf:
                stop_by_s = time.monotonic() + STOPPING_S
                child.send(msgpack.packb(STOP))
            try:
                message = child.receive(POLL_S)
            except TimeoutError:
                continue
            except Exited as error:
                return _death(error.status)
            if message != STEP:
                return _results().validate_python(message)
            heard_s = time.monotonic()
        if stop_by_s < math.inf:
            return Failed(reason=f"the worker did not stop within {STOPPING_S:.0f} s, and was killed")
        return Failed(reason=f"the worker hung for {self._silent_s:.0f} s, and was killed")


def _death(status: int | None) -> Failed:
    if status is None or status >= 0:
        return Failed(reason=f"the worker ended with status {status}; its log says why")
    if -status == signal.SIGKILL:
        return Failed(reason="the worker was killed, most likely because memory ran out")
    return Failed(reason=f"the worker crashed: {signal.strsignal(-status)}")
