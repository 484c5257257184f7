"""Draws noise from a stream of random bytes: the system's, unless an emulated run gives a seeded one."""

import math
import os
from collections.abc import Callable

import numpy as np

from sunfed.privacy.accounting import deviation_for


class Noise:
    def __init__(self, read: Callable[[int], bytes] | None = None) -> None:
        self._read = read or os.urandom

    def uniform(self, count: int) -> np.ndarray:
        """Strictly between 0 and 1."""
        return ((np.frombuffer(self._read(8 * count), np.uint64) >> np.uint64(12)) + 0.5) / 2.0**52

    def normal(self, *shape: int) -> np.ndarray:
        """By Box and Muller's transform."""
        count = math.prod(shape)
        return (np.sqrt(-2 * np.log(self.uniform(count))) * np.cos(2 * np.pi * self.uniform(count))).reshape(shape)

    def laplace(self, scale: float) -> float:
        first, second = self.uniform(2)
        return scale * math.log(first / second)

    def added(self, sums: np.ndarray, reach: float, rho: float) -> np.ndarray:
        """The Gaussian mechanism, for sums that one sample moves by a length of at most `reach`.

        The result is rounded to float32, since the last bits of a float64 sum can betray its terms (Mironov, 2012).
        """
        noisy = sums + reach * deviation_for(rho) * self.normal(*sums.shape)
        return np.asarray(noisy, np.float32).astype(np.float64)
