"""Measures of batches and activations. Apart from the rest, so that a perceptron needs no ONNX library."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

BATCH_VALUES = 1 << 18  # of input: enough to hide overhead, while activations still fit the processor's cache

Forward = Callable[[np.ndarray], np.ndarray]


def one_blas_thread() -> AbstractContextManager:
    """For small products between batches. Idle BLAS threads spin, which would double a pass's CPU seconds."""
    return _pools().limit(limits=1, user_api="blas")


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()


def batch_size(sample_shape: tuple[int, ...]) -> int:
    return max(BATCH_VALUES // math.prod(sample_shape), 1)


def disagreement(found: np.ndarray, expected: np.ndarray) -> float:
    """Return the error as a share of how much the samples differ from each other, which is all that a head can use."""
    error, spread = np.linalg.norm(found - expected), np.linalg.norm(expected - expected.mean(axis=0))
    return float(error) / max(float(spread), 1e-30) if np.isfinite(error) else math.inf


def extremes(seen: Iterable[list[np.ndarray]]) -> np.ndarray:
    """Return each site's least and greatest value, as rows of two."""
    found = np.stack([np.array([(it.min(), it.max()) for it in part], np.float32).reshape(-1, 2) for part in seen])
    return np.stack([found[..., 0].min(axis=0), found[..., 1].max(axis=0)], axis=1)


def widened(ranges: np.ndarray) -> np.ndarray:
    """Take in zero, and round outwards to an eighth of an octave: no sample's value and no rounding error survive."""
    sizes = (np.nan_to_num(ranges) * [-1, 1]).clip(0, 1e30)
    coarse = 2 ** (np.ceil(8 * np.log2(sizes.clip(min=1e-30))) / 8)
    return (np.where(sizes > 0, coarse, 0) * [-1, 1]).astype(np.float32)


def narrowed(features: np.ndarray) -> np.ndarray:
    """As features are stored: in float16, with what lies beyond its range held at the edge."""
    largest = float(np.finfo(np.float16).max)
    return features.clip(-largest, largest).astype(np.float16)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30)
