"""From pixels to a model's input. It needs no torch, so that training and prediction cannot drift apart."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

# Keys' kernels: the sharper one (torch's and OpenCV's) to enlarge, and Pillow's, widened, to shrink.
ENLARGING, SHRINKING = -0.75, -0.5


def preprocess(
    pixels: np.ndarray,
    image_px: int,
    mean: Sequence[float],
    std: Sequence[float],
    convert: Callable[[np.ndarray], Any] = np.asarray,
) -> Any:
    """Turn uint8 images (batch, height, width, 3) into normalised float32 (batch, image_px, image_px, 3).

    Resizing is bicubic, antialiased when it shrinks. The work is done on whatever `convert` makes of a NumPy array.
    """
    count, height, width, _ = pixels.shape
    offset, spread = (convert(255 * np.array(values, np.float32)) for values in (mean, std))
    batch = (convert(pixels) - offset) / spread  # first, while small images still have few pixels
    if width != image_px:
        batch = convert(_resampling(width, image_px)) @ batch
    if height != image_px:
        batch = convert(_resampling(height, image_px)) @ batch.reshape(count, height, image_px * 3)
    return batch.reshape(count, image_px, image_px, 3)


@lru_cache(maxsize=64)
def _resampling(source: int, target: int) -> np.ndarray:
    """Return the matrix that resamples one axis. A product with it is several times faster than interpolating."""
    step = source / target
    a, reach = (SHRINKING, step) if step > 1 else (ENLARGING, 1.0)
    # Enlarging repeats the edge pixels; shrinking leaves out what lies beyond them.
    places = np.arange(source) if step > 1 else np.arange(-2, source + 2)
    x = np.abs(places + 0.5 - (np.arange(target)[:, None] + 0.5) * step) / reach
    weights = np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, np.where(x < 2, a * (((x - 5) * x + 8) * x - 4), 0))
    matrix = np.zeros((source, target))
    np.add.at(matrix, places.clip(0, source - 1), weights.T)
    return np.ascontiguousarray((matrix / matrix.sum(axis=0)).T, np.float32)
