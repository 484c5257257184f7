"""The head in closed form: linear discriminant analysis on the fleet's summed statistics.

It equals a fit on the pooled data, whatever the split and the order of arrival, and it treats every class as equally
likely, so a rare one is not drowned.
"""

from collections.abc import Sequence

import numpy as np

from sunfed.config import thresholds
from sunfed.errors import PeerError
from sunfed.tensors import head
from sunfed.tensors.codec import CLASSES, Tensors, pack_names
from sunfed.tensors.moments import Moments

SHRINKAGE = 0.5  # times features per sample: the less data, the less the covariance is trusted
LEAST_SHRINKAGE = 1e-3
# Gaussian logits are far too sure of themselves. This scale lets a trained layer be added to them.
LOGIT_SCALE = 0.15
MAX_FEATURE = 65504.0  # nodes keep features as float16
MAX_SCALE_OF_FLEET = 1000.0  # for the mean square of a node's features


def verify(moments: Moments, max_samples: int, fleet: Moments | None) -> None:
    """Raise PeerError unless some data could have produced these statistics."""
    samples, least = int(moments.counts.sum()), thresholds.MIN_CLASS_SAMPLES
    if not (np.isfinite(moments.sums).all() and np.isfinite(moments.products).all()):
        raise PeerError("its statistics hold NaN or infinity")
    if moments.counts.size and not least <= moments.counts.min() <= moments.counts.max() <= samples <= max_samples:
        raise PeerError(f"its statistics count {moments.counts.min()} to {moments.counts.max()} samples in a class")
    if not samples:
        if moments.products.any():
            raise PeerError("its statistics count no samples and are not zero")
        return
    power = moments.mean_square()
    if power > MAX_FEATURE**2 or (fleet and fleet.counts.any() and power > MAX_SCALE_OF_FLEET * fleet.mean_square()):
        raise PeerError(f"its features have a mean square of {power:.3g}, far from the fleet's")
    scatter = moments.scatter()
    # Rounding to float32 on the wire may push an eigenvalue this far below zero.
    scatter[np.diag_indices_from(scatter)] += 1e-5 * power * samples * np.sqrt(len(scatter)) + 1e-12
    try:
        np.linalg.cholesky(scatter)
    except np.linalg.LinAlgError as error:
        raise PeerError("no data could give its statistics: they imply a negative variance") from error


def standardisation(total: Moments) -> Tensors:
    samples = total.counts.sum()
    mean = total.sums.sum(axis=0) / samples
    variance = np.maximum(total.squares() / samples - mean**2, 0)
    # A feature that hardly varies here must not be blown up where it does.
    scale = 1 / np.sqrt(variance + 0.01 * variance.mean() + 1e-12)
    return {head.MEAN: mean.astype(np.float32), head.SCALE: scale.astype(np.float32)}


def solve(total: Moments, classes: Sequence[str], standard: Tensors) -> Tensors:
    """Return the linear head for `classes`, on features standardised as `standard` says."""
    samples, width = total.counts.sum(), total.sums.shape[1]
    scale = standard[head.SCALE].astype(np.float64)
    rows = [total.classes.index(name) for name in classes]
    counts = total.counts[rows]
    centres = (total.sums[rows] / counts[:, None] - standard[head.MEAN]) * scale
    covariance = total.scatter()
    covariance *= np.outer(scale, scale / samples)
    shrinkage = max(LEAST_SHRINKAGE, SHRINKAGE * width / samples)
    covariance[np.diag_indices(width)] += shrinkage
    precision = np.linalg.inv(covariance)
    weight = centres @ precision
    # A centre from few samples lies too far out by its own noise, which would count against rare classes.
    noise = (width - shrinkage * np.trace(precision)) / counts
    bias = -0.5 * (np.sum(weight * centres, axis=1) - noise)
    names = {CLASSES: pack_names(classes), head.COUNTS: counts}
    linear = {head.WEIGHT: LOGIT_SCALE * weight, head.BIAS: LOGIT_SCALE * bias}
    return standard | {name: values.astype(np.float32) for name, values in linear.items()} | names
