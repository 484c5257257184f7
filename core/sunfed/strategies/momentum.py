"""FedAvgM (Hsu and others, 2019), as the staged course uses it."""

import math

import numpy as np

from sunfed.strategies.base import Strategy
from sunfed.tensors.codec import Tensors
from sunfed.tensors.deltas import is_statistic


class FedAvgM(Strategy):
    def weight(self, samples: int) -> float:
        """The square root keeps one large node from deciding a round."""
        return math.sqrt(samples)

    def server_step(self, mean: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        change, state = dict(mean), dict(state)
        for name, values in mean.items():
            if values.dtype.kind == "f" and not is_statistic(name):
                velocity = np.asarray(self.server_momentum * state.get(f"velocity/{name}", 0) + values)
                state[f"velocity/{name}"], change[name] = velocity, self.server_rate * velocity
        return change, state


class FromScratch(FedAvgM):
    def logit_offsets(self, class_counts: np.ndarray) -> np.ndarray:
        """Logit adjustment (Menon and others, 2021): the weights need not learn the node's own mix of classes."""
        return np.log1p(class_counts).astype(np.float32)


class FineTuning(FedAvgM):
    FIXED_HEAD = True
