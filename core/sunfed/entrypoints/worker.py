"""The worker's side: reads jobs from standard input and writes their results to standard output, as msgpack."""

import logging
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack
from pydantic import TypeAdapter

from sunfed.ipc.worker import STEP, STOP, WorkerInit
from sunfed.learning.jobs.runner import JobRunner
from sunfed.logs import log_to_stderr
from sunfed.protocol.jobs import Failed, WorkerJob, attempt
from sunfed.storage.blobs import Blobs

STEP_EVERY_S = 1.0


class _Parent:
    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's print must not corrupt a result
        self._stopped, self._told_s = False, time.monotonic()
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, data: bytes) -> None:
        self._results.write(data)
        self._results.flush()
        self._told_s = time.monotonic()

    def step(self, _share: float) -> bool:
        if time.monotonic() - self._told_s >= STEP_EVERY_S:
            self.tell(msgpack.packb(STEP))
        return self._stopped

    def _listen(self) -> None:
        for item in msgpack.Unpacker(os.fdopen(sys.stdin.fileno(), "rb", buffering=0)):
            self._stopped = item == STOP
            if not self._stopped:
                self.inbox.put(item)
        os._exit(0)  # the service is gone, and nobody is minding the battery


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the service too, which ends this process
    with suppress(OSError):  # when memory runs out, Linux must kill this process and not the service
        Path("/proc/self/oom_score_adj").write_text("1000")
    log_to_stderr()
    parent = _Parent()
    orders = WorkerInit.model_validate(parent.inbox.get())
    trainer = JobRunner(orders.worker_config, Blobs(Path(orders.blobs)))
    jobs: TypeAdapter[Any] = TypeAdapter(WorkerJob)
    while True:
        try:
            result = attempt(trainer.run, jobs.validate_python(parent.inbox.get()), orders.shard, parent.step)
        except Exception as error:  # the cause goes to the coordinator, since nobody reads a log on a pole
            logging.exception("A job crashed")
            result = Failed(reason=f"{type(error).__name__}: {error}"[:1000])
        parent.tell(result.pack())


if __name__ == "__main__":
    main()
