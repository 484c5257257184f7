"""The worker's side: reads jobs from standard input and writes their results to standard output, as msgpack."""

import logging
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

import msgpack
from pydantic import TypeAdapter

from sunfed.blobs import Blobs
from sunfed.jobs import WorkerJob, attempt
from sunfed.learning.trainer import Trainer
from sunfed.worker import STOP, Orders


def _listen(inbox: "queue.SimpleQueue[Any]", stop: threading.Event) -> None:
    for item in msgpack.Unpacker(os.fdopen(sys.stdin.fileno(), "rb", buffering=0)):
        if item == STOP:
            stop.set()
        else:
            stop.clear()
            inbox.put(item)
    os._exit(0)  # the service is gone, and nobody is minding the battery


def main() -> None:
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's print must not corrupt a result
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("sunfed").setLevel(logging.INFO)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    stop = threading.Event()
    threading.Thread(target=_listen, args=(inbox, stop), daemon=True).start()
    orders = Orders.model_validate(inbox.get())
    trainer = Trainer(orders.workbench, Blobs(Path(orders.blobs)))
    jobs: TypeAdapter[Any] = TypeAdapter(WorkerJob)
    while True:
        result = attempt(trainer.run, jobs.validate_python(inbox.get()), orders.shard, lambda _: stop.is_set())
        results.write(result.pack())
        results.flush()


if __name__ == "__main__":
    main()
