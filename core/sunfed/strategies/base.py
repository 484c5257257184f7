"""The interface of a learning algorithm. Its defaults are FedAvg (McMahan and others, 2017).

A strategy object keeps nothing between calls. Its state is tensors, which are handed in and given back, and which the
caller stores in the same commit as the step. So a power cut needs no thought here.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sunfed.protocol.model_card import Precision
from sunfed.tensors import deltas
from sunfed.tensors.codec import Tensors


@dataclass(frozen=True)
class Strategy:
    """The fields are the coordinator's settings. A node's strategy has their defaults, and no use for them."""

    FIXED_HEAD: ClassVar[bool] = False  # the head and BatchNorm's statistics do not train
    MAX_NORM_OF_MEDIAN: ClassVar[float] = math.inf  # a longer update is shortened to this

    server_rate: float = 1.0
    server_momentum: float = 0.0

    # The local objective

    def logit_offsets(self, class_counts: np.ndarray) -> np.ndarray:
        """Return what training adds to the logits, given the node's samples of each class."""
        return np.zeros(len(class_counts), np.float32)

    def correct_gradient(self, name: str, gradient: Any, weight: Any, start: Any) -> Any:
        """Return the gradient to step along. `start` is the weight as the round began; all three are torch tensors."""
        return gradient

    @property
    def corrects_gradients(self) -> bool:
        """Such a strategy needs a copy of the weights, and trains in torch whatever the model."""
        return type(self).correct_gradient is not Strategy.correct_gradient

    # The compressor

    def compress(
        self, before: Tensors, after: Tensors, kept: Mapping[str, deltas.Kept], precision: Precision, state: Tensors
    ) -> tuple[Tensors, Tensors]:
        """Return the update to send, and the node's state for its next one."""
        return deltas.make_update(before, after, kept, precision, state)

    def decompress(self, update: Tensors, model: Tensors) -> Iterator[deltas.Change]:
        """Raises PeerError if the update does not fit the model."""
        return deltas.read_update(update, model)

    # The aggregator

    def weight(self, samples: int) -> float:
        """Return an update's weight in the mean."""
        return float(samples)

    def server_step(self, model: Tensors, mean: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """From the weighted mean of the checked updates, return the model's change and the coordinator's state."""
        return mean, state
