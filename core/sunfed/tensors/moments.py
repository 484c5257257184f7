"""A node's exact sums: each class's count and feature sum, and XᵀX. They add and subtract, and stay on the node."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from sunfed.errors import PeerError
from sunfed.tensors.codec import CLASSES, Tensors, pack_names, unpack_names


@cache
def _lower(width: int) -> np.ndarray:
    return np.tri(width, dtype=bool)


@dataclass
class Moments:
    classes: tuple[str, ...]
    counts: np.ndarray
    sums: np.ndarray
    products: np.ndarray  # XᵀX is symmetric, so this is its lower triangle, row by row

    @classmethod
    def empty(cls, width: int) -> "Moments":
        return cls((), np.zeros(0, np.int64), np.zeros((0, width)), np.zeros(width * (width + 1) // 2))

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, names: tuple[str, ...]) -> "Moments":
        present, positions, counts = np.unique(labels, return_inverse=True, return_counts=True)
        members = (positions == np.arange(len(present))[:, None]).astype(np.float32)
        products = (features.T @ features)[_lower(features.shape[1])]
        return cls(tuple(names[label] for label in present), counts, members @ features, products)

    @classmethod
    def about_means(
        cls, classes: tuple[str, ...], counts: np.ndarray, sums: np.ndarray, scatter: np.ndarray
    ) -> "Moments":
        return cls(classes, counts, sums, (scatter + (sums.T / counts) @ sums)[_lower(len(scatter))])

    @classmethod
    def unpack(cls, arrays: Tensors, width: int) -> "Moments":
        if arrays.keys() != {CLASSES, "counts", "sums", "products"}:
            raise PeerError("it holds no statistics")
        classes, counts = tuple(unpack_names(arrays[CLASSES])), arrays["counts"]
        shapes = counts.shape, arrays["sums"].shape, arrays["products"].shape
        if counts.dtype != np.int64 or shapes != ((len(classes),), (len(classes), width), (width * (width + 1) // 2,)):
            raise PeerError(f"its statistics have the shapes {shapes}, for {len(classes)} classes of {width} features")
        return cls(classes, counts, arrays["sums"].astype(np.float64), arrays["products"].astype(np.float64))

    def pack(self) -> Tensors:
        values: Tensors = {"sums": self.sums.astype(np.float32), "products": self.products.astype(np.float32)}
        return values | {CLASSES: pack_names(self.classes), "counts": self.counts.astype(np.int64)}

    def add(self, other: "Moments", sign: int = 1) -> None:
        classes = list(dict.fromkeys(self.classes + other.classes))
        position, new = {name: at for at, name in enumerate(classes)}, len(classes) - len(self.classes)
        rows = [position[name] for name in other.classes]
        counts, sums = np.pad(self.counts, (0, new)), np.pad(self.sums, ((0, new), (0, 0)))
        counts[rows] += sign * other.counts
        sums[rows] += sign * other.sums
        (np.add if sign > 0 else np.subtract)(self.products, other.products, out=self.products)
        left = np.flatnonzero(counts)
        self.classes, self.counts, self.sums = tuple(classes[at] for at in left), counts[left], sums[left]
        if not self.classes:  # only rounding error remains
            self.products.fill(0)

    def scatter(self) -> np.ndarray:
        """The sum of outer products about each class's own mean."""
        width = self.sums.shape[1]
        matrix = np.empty((width, width))
        matrix[_lower(width)] = matrix.T[_lower(width)] = self.products
        matrix -= (self.sums.T / self.counts) @ self.sums
        return matrix
