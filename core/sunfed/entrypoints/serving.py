"""The serving child: classifies with the node's adopted model, on the engine that the forward-only tier uses."""

import os
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np

from sunfed.config.task import BUILT_IN
from sunfed.data.custom_task import CustomTask
from sunfed.errors import InputError, PeerError
from sunfed.ipc.child import UNICODE_ERRORS, Parent
from sunfed.ipc.serving_messages import DONE, READY, Request, ServingInit
from sunfed.learning.features.extractor import Backbone, Extractor
from sunfed.logs import log_to_stderr
from sunfed.protocol.jobs import Deployed
from sunfed.storage.blobs import Blobs
from sunfed.tensors import codec, head

if TYPE_CHECKING:
    from sunfed.learning.torch_backend.engine import Engine


class Server:
    def __init__(self, init: ServingInit) -> None:
        self.worker_config, self.blobs = init.worker_config, Blobs(Path(init.blobs))
        self.extractor = Extractor(cache(self._engine), self.worker_config.compute, Path(self.worker_config.folder))
        self._loaded = lru_cache(maxsize=1)(self._load)

    def answer(self, request: Request) -> Iterator[Any]:
        try:
            backbone, rest = self._loaded(request.deployed)
        except (InputError, PeerError, OSError) as error:  # a blob is swept once a newer model is adopted
            yield f"the model cannot be loaded: {error}"
            return
        yield READY
        items = [*map(os.fsdecode, request.paths), *map(_unpacked, request.inputs)]
        labels = codec.unpack_names(rest[codec.CLASSES])
        yield from backbone.input_spec.classify(
            items, lambda inputs: head.logits(rest, backbone.forward(inputs)), labels
        )
        yield DONE

    def _load(self, deployed: Deployed) -> tuple[Backbone, codec.Tensors]:
        model = {name: it for part in deployed.parts for name, it in codec.decode(self.blobs.read(part)).items()}
        if not codec.unpack_names(model[codec.CLASSES]):
            raise InputError("it has no classes yet")
        backbone = {name: model.pop(name) for name in list(model) if name.startswith("backbone.")}
        return self.extractor.ready(deployed.card, codec.fingerprint(backbone), lambda: backbone), model

    def _engine(self) -> "Engine":
        from sunfed.learning.torch_backend.engine import Engine

        if self.worker_config.task.name not in BUILT_IN:
            CustomTask(self.worker_config.task)  # imports the user's code, which the engine needs to build the model
        return Engine(self.worker_config.compute, Path(self.worker_config.folder))


def _unpacked(item: Any) -> Any:
    try:
        return np.frombuffer(item["data"], item["dtype"]).reshape(item["shape"]) if isinstance(item, dict) else item
    except (KeyError, TypeError, ValueError):
        return None  # which is refused like any other input that is no array


def main() -> None:
    parent = Parent()
    log_to_stderr()
    server = Server(ServingInit.model_validate(next(parent.messages)))
    for request in parent.messages:
        for answer in server.answer(Request.model_validate(request)):
            parent.send(msgpack.packb(answer, unicode_errors=UNICODE_ERRORS))


if __name__ == "__main__":
    main()
