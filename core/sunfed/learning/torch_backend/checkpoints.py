"""A long job's progress on disk, so that a power cut repeats only the last few minutes."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from sunfed.errors import PeerError
from sunfed.learning.torch_backend.models import as_numpy
from sunfed.records import digest_of
from sunfed.storage.blobs import write_atomically
from sunfed.tensors import codec

logger = logging.getLogger(__name__)

VERSION = "checkpoint-v1"
EVERY_S = 180.0  # a ResNet-18 writes about 80 MB each time, and flash wears
STAMP = "@stamp"


class Checkpoint:
    """`identity` holds all that the job's result depends on. A file written for any other job is ignored."""

    def __init__(self, path: Path, identity: bytes) -> None:
        self.path, self.identity = path, f"{VERSION} {digest_of(identity)}"
        self.due_s = time.monotonic() + EVERY_S
        for draft in path.parent.glob(f".{path.name}.*"):  # left by a cut in the middle of a write
            draft.unlink()

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        try:
            saved = codec.decode(self.path.read_bytes())
        except FileNotFoundError:
            return
        except (OSError, PeerError) as error:
            logger.warning("Training starts afresh, since %s cannot be read (%s)", self.path, error)
            return
        stamp = saved.pop(STAMP, np.zeros(0))
        if saved.keys() == state.keys() and np.array_equal(stamp, self._stamp(saved)):
            for name, tensor in state.items():
                tensor.detach().copy_(torch.from_numpy(saved[name]))
            logger.info("Training resumes from %s", self.path)

    def save_if_due(self, state: Mapping[str, torch.Tensor]) -> None:
        if time.monotonic() < self.due_s:
            return
        arrays = {name: as_numpy(tensor) for name, tensor in state.items()}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, codec.encode(arrays | {STAMP: self._stamp(arrays)}))
        except OSError as error:
            logger.warning("Training goes on without a checkpoint: %s cannot be written (%s)", self.path, error)
        self.due_s = time.monotonic() + EVERY_S

    def _stamp(self, arrays: codec.Tensors) -> np.ndarray:
        """It covers the values too, since the tensor format does not notice a flipped bit."""
        return codec.pack_names([self.identity, codec.fingerprint(arrays)])
