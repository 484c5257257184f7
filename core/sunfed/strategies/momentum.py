"""FedAvgM (Hsu and others, 2019), and the form of it that fine-tunes a pretrained backbone."""

import math

import numpy as np

from sunfed.strategies.base import Strategy
from sunfed.tensors.codec import Tensors
from sunfed.tensors.deltas import is_statistic


class FedAvgM(Strategy):
    MAX_NORM_OF_MEDIAN = 5.0

    def weight(self, samples: int) -> float:
        """The square root keeps one large node from deciding a round."""
        return math.sqrt(samples)

    def server_step(self, model: Tensors, mean: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        change, state = dict(mean), dict(state)
        for name, values in mean.items():
            if values.dtype.kind == "f" and not is_statistic(name):
                velocity = np.asarray(self.server_momentum * state.get(f"velocity/{name}", 0) + values)
                state[f"velocity/{name}"], change[name] = velocity, self.server_rate * velocity
        return change, state


class FineTuning(FedAvgM):
    """Nodes take a few steps of Adam under a fixed head."""

    FIXED_HEAD = True
