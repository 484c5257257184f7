"""A private node's statistics. Each sample goes into one increment, and the noisy increments add up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np

from sunfed.config import thresholds
from sunfed.privacy.accounting import deviation_for
from sunfed.privacy.noise import Noise
from sunfed.tensors.codec import CLASSES, Tensors, pack_names, unpack_names
from sunfed.tensors.sketch import Sketch

# Shares of an increment's budget. Where the scatter would drown in its noise, the sums get its share too.
RADIUS, COUNTS, SUMS, SCATTER = 0.025, 0.05, 0.35, 0.55
DROWNED = 0.05  # the share of all variance that the scatter's noise may put into one direction
HEADROOM = 1.25  # features are clipped at this times their median length
OCTAVES, HALVINGS = 16, 9  # a median is sought between 2^-16 and 2^16, to within 2%

Slab = tuple[np.ndarray, np.ndarray]  # features, and their positions among the increment's classes


@dataclass
class NoisyMoments:
    """Nothing in it is secret any more."""

    classes: tuple[str, ...]
    counts: np.ndarray
    sums: np.ndarray
    sum_noise: np.ndarray  # for each class, the variance of each of its sums
    products: np.ndarray  # the scatter's lower triangle, row by row
    product_samples: np.ndarray  # behind those, and then the variance of an entry on the diagonal
    spread: np.ndarray  # the samples so far, and their squared distances from their class's mean

    @classmethod
    def empty(cls, width: int) -> "NoisyMoments":
        none, products = np.zeros(0), np.zeros(width * (width + 1) // 2, np.float32)
        return cls((), none, np.zeros((0, width)), none, products, np.zeros(2), np.zeros(2))

    @classmethod
    def unpack(cls, arrays: Tensors) -> "NoisyMoments":
        return cls(tuple(unpack_names(arrays[CLASSES])), *(arrays[field.name].copy() for field in fields(cls)[1:]))

    def pack(self) -> Tensors:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]} | {
            CLASSES: pack_names(self.classes)
        }

    def add(self, slabs: Sequence[Slab], classes: Sequence[str], rho: float, noise: Noise) -> np.ndarray:
        """Add an increment at a cost of `rho` to each of its samples. Return its noisy count of each class."""
        width, rows = self.sums.shape[1], self._rows(classes)
        counts = np.zeros(len(classes))
        for _, labels in slabs:
            counts += np.bincount(labels, minlength=len(classes))
        counts = noise.added(counts, 1, COUNTS * rho)
        samples = max(float(counts.sum()), 1.0)
        has_scatter = deviation_for(SCATTER * rho) * math.sqrt(2 * width) / samples < DROWNED

        sums, sums_rho = np.zeros((len(classes), width)), (SUMS if has_scatter else SUMS + SCATTER) * rho
        origin = np.zeros_like(sums)
        radius = HEADROOM * _median_length(slabs, origin, RADIUS * rho, noise)
        for features, labels in _clipped(slabs, origin, radius):
            sums += (labels == np.arange(len(classes))[:, None]) @ features
        self.counts[rows] += counts
        self.sums[rows] += noise.added(sums, radius, sums_rho)
        self.sum_noise[rows] += (radius * deviation_for(sums_rho)) ** 2

        means, mean_noise = (values[rows] for values in self._means())
        radius = _median_length(slabs, means, RADIUS * rho, noise)
        own_noise = width * np.average(mean_noise, weights=counts.clip(min=1))
        self.spread += samples, samples * max(radius**2 - own_noise, 0.1 * radius**2)
        if has_scatter:
            self._add_scatter(_clipped(slabs, means, radius), radius, SCATTER * rho, noise)
            self.product_samples += samples, (radius**2 * deviation_for(SCATTER * rho)) ** 2
        return counts

    def sketch(self) -> Sketch:
        width, (means, mean_noise) = self.sums.shape[1], self._means()
        kept, variance = self.counts >= 1, self.spread[1] / max(self.spread[0], 1) / width
        counts = np.rint(self.counts[kept]).astype(np.int64)
        directions = self._directions(variance)[: thresholds.sketch_rank(int(counts.sum()), width)]
        rest = np.full(width, max(variance - np.square(directions).sum() / width, 0.1 * variance))
        classes = tuple(name for name, is_kept in zip(self.classes, kept, strict=True) if is_kept)
        return Sketch(classes, counts, counts, means[kept], directions, rest, mean_noise[kept])

    def _rows(self, classes: Sequence[str]) -> list[int]:
        position = {name: at for at, name in enumerate(dict.fromkeys((*self.classes, *classes)))}
        new, self.classes = len(position) - len(self.classes), tuple(position)
        self.counts, self.sum_noise = np.pad(self.counts, (0, new)), np.pad(self.sum_noise, (0, new))
        self.sums = np.pad(self.sums, ((0, new), (0, 0)))
        return [position[name] for name in classes]

    def _means(self) -> tuple[np.ndarray, np.ndarray]:
        counts = self.counts.clip(min=1)
        return self.sums / counts[:, None], self.sum_noise / counts**2

    def _add_scatter(self, residuals: Iterator[Slab], radius: float, rho: float, noise: Noise) -> None:
        width = self.sums.shape[1]
        scatter, lower = np.zeros((width, width)), np.tri(width, dtype=bool)
        for features, _ in residuals:
            scatter += features.T @ features
        # With √2 on the entries that stand for two, a sample's outer product is a vector of length radius².
        factor = np.where(np.eye(width, dtype=bool), 1, math.sqrt(2))[lower]
        self.products += (noise.added(scatter[lower] * factor, radius**2, rho) / factor).astype(np.float32)

    def _directions(self, variance: float) -> np.ndarray:
        """Those that stand out of the noise, shrunk for it (Gavish and Donoho, 2017)."""
        width, (samples, entry_noise) = self.sums.shape[1], self.product_samples
        if not samples:
            return np.zeros((0, width))
        covariance = np.zeros((width, width))
        covariance[np.tri(width, dtype=bool)] = self.products / samples
        values, vectors = np.linalg.eigh(covariance)
        edge = math.sqrt(2 * width * entry_noise) / samples  # the largest eigenvalue of the noise alone
        strong = np.flatnonzero(values - variance > 1.02 * edge)[::-1]
        return (vectors[:, strong] * (np.square(values[strong] - variance) - edge**2) ** 0.25).T


def _about(slabs: Sequence[Slab], centres: np.ndarray) -> Iterator[Slab]:
    """A value that is not finite would pass through any clipping."""
    for features, labels in slabs:
        yield np.nan_to_num(features.astype(np.float64), posinf=0, neginf=0) - centres[labels], labels


def _clipped(slabs: Sequence[Slab], centres: np.ndarray, radius: float) -> Iterator[Slab]:
    for features, labels in _about(slabs, centres):
        yield features * (radius / np.linalg.norm(features, axis=1, keepdims=True).clip(min=radius)), labels


def _median_length(slabs: Sequence[Slab], centres: np.ndarray, rho: float, noise: Noise) -> float:
    """By bisection. Each step asks, with noise, how many more are longer than are not."""
    lengths = np.concatenate([np.zeros(0), *(np.linalg.norm(it, axis=1) for it, _ in _about(slabs, centres))])
    octave, step = 0.0, OCTAVES / 2
    for _ in range(HALVINGS):
        surplus = noise.added(np.sum(np.where(lengths > 2**octave, 1.0, -1.0), keepdims=True), 1, rho / HALVINGS)
        octave, step = octave + math.copysign(step, surplus[0]), step / 2
    return 2**octave
