"""What the agent and its serving child say to each other, as msgpack on the child's standard streams.

The agent sends `ServingInit` once, then a `Request` at a time. The child answers `READY` when the model is loaded, then
a `Prediction` for each sample, then `DONE`. In place of `READY` it may send the text of a fault, and nothing more.
"""

from typing import Any

from sunfed.config.task import WorkerConfig
from sunfed.protocol.jobs import Deployed
from sunfed.records import Record

READY, DONE = True, None


class ServingInit(Record):
    worker_config: WorkerConfig
    blobs: str


class Request(Record):
    deployed: Deployed
    paths: tuple[bytes, ...] = ()  # as the file system spells them, which need not be text
    inputs: tuple[Any, ...] = ()  # files' bytes, lists of numbers, or arrays as {dtype, shape, data}
