"""The head in closed form: linear discriminant analysis (LDA) on the nodes' statistics.

It does not depend on the order in which they came, and it treats every class as equally likely, so that a rare one is
not drowned.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sunfed.config import thresholds
from sunfed.tensors import head
from sunfed.tensors.codec import CLASSES, Tensors, pack_names
from sunfed.tensors.deltas import on_int8_grid
from sunfed.tensors.sketch import Sketch

SHRINKAGE = 0.5  # times features per sample: the less data, the less the covariance is trusted
LEAST_SHRINKAGE = 1e-3
# Noise in the means is alike in all directions, so those in which features hardly vary must not be blown up.
NOISE_RIDGE = 100.0  # times its variance
CLIPPING_ERROR = 0.1  # of a private node's means, along their own direction
LEAST_TRUST = 0.5  # in the correlations that a node's few directions imply
# Gaussian logits are far too sure of themselves. This scale lets a trained layer be added to them.
LOGIT_SCALE = 0.15
TUNING_SHRINKAGE, TUNING_LEAD = 3.0, 1.7  # the lead is in logits, and makes a class's own mean about 85% likely
MEAN_HEAD_SCALE = 17.0  # the logit of a feature vector of typical length that points straight at its class


class Pooled(NamedTuple):
    classes: tuple[str, ...]
    counts: np.ndarray
    means: np.ndarray
    covariance: np.ndarray  # within a class, which includes how its sites differ
    sampling: np.ndarray  # for each class, the error of its mean is this times that covariance,
    noise: np.ndarray  # and this variance in each feature, from private nodes


def pool(sketches: Iterable[Sketch], width: int) -> Pooled:
    """Takes one node at a time, so memory does not grow with the fleet."""
    counts: dict[str, float] = {}
    means: dict[str, np.ndarray] = {}
    errors: dict[str, np.ndarray] = {}
    scatter, all_samples = np.zeros((width, width)), 0.0
    for sketch in sketches:
        weights, samples = sketch.weights(), sketch.samples().sum()
        all_samples += samples
        trust, noise = _trust(sketch), np.zeros(len(weights)) if sketch.noise is None else sketch.noise
        rows = [sketch.directions * np.sqrt(trust * samples)]
        own_errors = np.square(weights) * [1 / sketch.samples(), noise]
        for name, weight, mean, error in zip(sketch.classes, weights, sketch.means, own_errors.T, strict=True):
            errors[name] = errors.get(name, 0) + error
            before, gap = counts.get(name, 0.0), mean - means.get(name, mean)
            counts[name], means[name] = before + weight, mean - gap * before / (before + weight)
            rows.append(gap[None] * np.sqrt(before * weight / (before + weight)))  # Chan's pairwise update
        stacked = np.concatenate(rows, dtype=np.float32)
        scatter += stacked.T @ stacked
        scatter[np.diag_indices(width)] += samples * (trust * sketch.rest + (1 - trust) * sketch.variance())
    totals = np.array(list(counts.values()))
    sampling, noise = np.reshape(list(errors.values()), (-1, 2)).T / np.square(totals)
    covariance = scatter / max(all_samples, 1)
    return Pooled(tuple(counts), totals, np.array(list(means.values())), covariance, sampling, noise)


def _trust(sketch: Sketch) -> float:
    """Directions from few samples overstate what they explain. A private node has shrunk its own."""
    if sketch.noise is not None:
        return 1.0
    most = thresholds.most_directions(len(sketch.rest))
    return min(1.0, max(LEAST_TRUST, len(sketch.directions) / most, 1 - 2 * sketch.rest_share()))


def standardisation(total: Pooled) -> Tensors:
    mean = np.average(total.means, axis=0, weights=total.counts)
    variance = total.covariance.diagonal() + np.average((total.means - mean) ** 2, axis=0, weights=total.counts)
    # A feature that hardly varies here must not be blown up where it does.
    scale = 1 / np.sqrt(variance + 0.01 * variance.mean() + 1e-12)
    return {head.MEAN: mean.astype(np.float32), head.SCALE: scale.astype(np.float32)}


def solve(total: Pooled, classes: Sequence[str], standard: Tensors, least: float = LEAST_SHRINKAGE) -> Tensors:
    """Return the linear head for `classes`, on features standardised as `standard` says."""
    width, scale = len(total.covariance), standard[head.SCALE].astype(np.float64)
    position = {name: at for at, name in enumerate(total.classes)}
    rows = [position[name] for name in classes]
    counts, centres = total.counts[rows], (total.means[rows] - standard[head.MEAN]) * scale
    covariance = total.covariance * np.outer(scale, scale)
    shrinkage = max(least, SHRINKAGE * width / total.counts.sum())
    ridge = shrinkage + NOISE_RIDGE * total.noise.mean() * np.square(scale)
    covariance[np.diag_indices(width)] += ridge
    if total.noise.any():
        covariance += np.outer(*[CLIPPING_ERROR * total.means.mean(axis=0) * scale] * 2)
    precision = np.linalg.inv(covariance)
    weight = centres @ precision
    # A centre from few samples lies too far out by its own noise, which would count against rare classes.
    noise = (width - ridge @ precision.diagonal()) * total.sampling[rows]
    noise += np.square(scale) @ precision.diagonal() * total.noise[rows]
    bias = -0.5 * (np.sum(weight * centres, axis=1) - noise)
    names = {CLASSES: pack_names(classes), head.COUNTS: np.rint(counts).astype(np.int64)}
    linear = {head.WEIGHT: LOGIT_SCALE * weight, head.BIAS: LOGIT_SCALE * bias}
    return standard | {name: values.astype(np.float32) for name, values in linear.items()} | names


def shrunk_head(total: Pooled) -> Tensors:
    """Return the head for fine-tuning by gradients. It fits the samples loosely, so that each still has an error."""
    standard = standardisation(total)
    solved = solve(total, total.classes, standard, TUNING_SHRINKAGE)
    logits = head.logits(solved, total.means)
    lead = np.mean(logits.diagonal() - logits.mean(axis=1))
    factor = (np.log(len(total.classes)) + TUNING_LEAD) / max(lead, 1e-6)
    weight = np.multiply(*on_int8_grid((factor * solved[head.WEIGHT] * standard[head.SCALE]).astype(np.float32)))
    bias = factor * solved[head.BIAS] - weight @ standard[head.MEAN]
    return {head.WEIGHT: weight, head.BIAS: bias.astype(np.float32), CLASSES: solved[CLASSES]}


def class_mean_head(total: Pooled) -> Tensors:
    """Return the head for local steps. Unlike LDA's, it leaves the features much to gain by moving to their class."""
    centre = total.means.mean(axis=0)
    spokes = total.means - centre
    lengths = np.linalg.norm(spokes, axis=1, keepdims=True)
    spread = np.sqrt(np.trace(total.covariance) + np.square(lengths).mean()) + 1e-12
    weight = (MEAN_HEAD_SCALE / spread * spokes / (lengths + 1e-12)).astype(np.float32)
    weight = np.multiply(*on_int8_grid(weight))
    return {head.WEIGHT: weight, head.BIAS: (-weight @ centre).astype(np.float32), CLASSES: pack_names(total.classes)}
