"""Finds each point's nearest neighbours in near-linear time, by comparing only within the leaves of random trees."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

LEAF, TREES = 512, 3
NEAREST, PROBES = 5, 64
CROWD_RANK = 128  # further down the list of neighbours than most bursts are long
OTHER_CLASS_RANK = 3  # so that a mislabelled frame or two do not count


class Neighbours(NamedTuple):
    pairs: np.ndarray  # (2, pairs), each of one class, and each once
    crowd: np.ndarray  # each point's distance to its CROWD_RANK-th neighbour, or a nearer one among few points
    other_class: np.ndarray  # and to the points of other classes, or infinity


def search(points: np.ndarray, labels: np.ndarray, reach: float) -> Neighbours:
    """Pair each point with the nearest few of its class that are within `reach`."""
    count, random = len(points), np.random.default_rng(0)
    crowd, other_class, codes = np.full(count, np.inf), np.full(count, np.inf), [np.zeros(0, np.int64)]
    for _ in range(TREES if count > LEAF else 1):
        for leaf in _leaves(points, np.arange(count), random):
            squares, same = _squared_distances(points[leaf]), labels[leaf, None] == labels[leaf]
            crowd[leaf] = np.minimum(crowd[leaf], _ranked(squares, min(CROWD_RANK, len(leaf) // 2)))
            others = _ranked(np.where(same, np.inf, squares), OTHER_CLASS_RANK - 1)
            other_class[leaf] = np.minimum(other_class[leaf], others)
            squares[~same] = np.inf
            nearest = np.argpartition(squares, min(NEAREST, len(leaf) - 1), axis=1)[:, : NEAREST + 1]
            row, column = np.nonzero(np.take_along_axis(squares, nearest, axis=1) < reach**2)
            low, high = np.sort([leaf[row], leaf[nearest[row, column]]], axis=0)
            codes.append((low * count + high)[low < high])
    return Neighbours(np.array(np.divmod(np.unique(np.concatenate(codes)), count)), crowd, other_class)


def share_with_neighbour(points: np.ndarray, reach: float) -> float:
    """Estimate the share of points that have another within `reach`, far more cheaply than a search."""
    lengths = np.einsum("ij,ij->i", points, points)
    probes = np.linspace(0, len(points) - 1, min(PROBES, len(points))).astype(np.int64)
    within = points[probes] @ points.T - lengths / 2 > (lengths[probes, None] - reach**2) / 2
    return float(np.mean(np.count_nonzero(within, axis=1) > 1))  # each is within reach of itself


def distances(points: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    pieces = np.array_split(pairs, pairs.shape[1] // 8192 + 1, axis=1)  # which bounds the memory
    return np.concatenate([np.linalg.norm(points[one] - points[other], axis=1) for one, other in pieces])


def _leaves(points: np.ndarray, members: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    if len(members) <= LEAF:
        yield members
        return
    # A random blend of some points leans towards the directions in which they spread, where a cut parts few neighbours.
    some = points[random.choice(members, 32)]
    direction = random.standard_normal(len(some), np.float32) @ (some - some.mean(axis=0))
    for half in np.array_split(members[np.argsort(points[members] @ direction, kind="stable")], 2):
        yield from _leaves(points, half, random)


def _squared_distances(points: np.ndarray) -> np.ndarray:
    points = points - points.mean(axis=0)
    lengths = np.square(points).sum(axis=1)
    return np.maximum(lengths[:, None] + lengths - 2 * (points @ points.T), 0)


def _ranked(squares: np.ndarray, rank: int) -> np.ndarray:
    rank = min(rank, len(squares) - 1)
    return np.sqrt(np.partition(squares, rank, axis=1)[:, rank])
