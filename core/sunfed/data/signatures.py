"""A few numbers for each sample that stay close when the sample is altered a little."""

from functools import lru_cache

import numpy as np
from PIL import Image

GREY_PX, COLOUR_PX = 8, 4
PICTURE_BYTES = GREY_PX**2 + 2 * COLOUR_PX**2
SKETCH_VALUES = 64
LEAST_CONTRAST = 1.5  # the standard deviation of grey levels, under which a picture shows nothing to know it by
# How much colour and exposure count beside the pattern of light and dark, whose length is 1.
COLOUR_WEIGHT, EXPOSURE_WEIGHT = 1.0, 0.25


def of_picture(pixels: np.ndarray) -> np.ndarray:
    """Return a thumbnail as bytes: grey, then the two planes of colour at half its size."""
    planes = Image.fromarray(pixels).convert("YCbCr").resize((GREY_PX, GREY_PX), Image.Resampling.BILINEAR)
    colour = np.asarray(planes.reduce(GREY_PX // COLOUR_PX))[..., 1:]
    return np.concatenate([np.asarray(planes)[..., 0].ravel(), colour.ravel()])


def of_arrays(inputs: np.ndarray) -> np.ndarray:
    """Return the values themselves if they are few, or else a count sketch, which roughly keeps distances."""
    values = inputs.reshape(len(inputs), -1).astype(np.float32)
    if values.shape[1] <= SKETCH_VALUES:
        return values
    values = np.pad(values * _signs(values.shape[1]), ((0, 0), (0, -values.shape[1] % SKETCH_VALUES)))
    return values.reshape(len(values), -1, SKETCH_VALUES).sum(axis=1)


def are_pictures(signatures: np.ndarray) -> bool:
    return signatures.dtype == np.uint8


def appearance(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which pictures show anything, and for each picture a vector that a change of light moves little.

    Unrelated pictures lie about 1.4 apart.
    """
    grey, colour = np.split(signatures.astype(np.float32), [GREY_PX**2], axis=1)
    level, contrast = grey.mean(axis=1, keepdims=True), grey.std(axis=1, keepdims=True)
    pattern = (grey - level) / (GREY_PX * np.maximum(contrast, LEAST_CONTRAST))
    colour = COLOUR_WEIGHT * (colour - 128) / (level + 16)
    return contrast[:, 0] >= LEAST_CONTRAST, np.hstack([pattern, colour, EXPOSURE_WEIGHT * np.log(level + 16)])


@lru_cache(maxsize=1)
def _signs(count: int) -> np.ndarray:
    # Signatures are stored, and NumPy keeps this generator's stream the same in every version.
    return np.random.RandomState(0).choice(np.array([-1, 1], np.float32), count)
