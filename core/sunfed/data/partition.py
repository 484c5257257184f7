"""Deal one dataset to the nodes of a fleet."""

import heapq

import numpy as np

from sunfed.config.task import TaskSettings
from sunfed.errors import InputError
from sunfed.records import seed_for


def partition(labels: np.ndarray, nodes: int, settings: TaskSettings, seed: int) -> list[np.ndarray]:
    """Return each node's positions in `labels`. Every sample goes to exactly one node."""
    random = np.random.default_rng(seed_for("partition", seed))
    members = [random.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    if settings.dirichlet is None:
        owners = _by_class(members, nodes, settings.classes_per_node)
    else:
        owners = [
            np.repeat(np.arange(nodes), _drawn_counts(len(rows), nodes, settings.dirichlet, random)) for rows in members
        ]
    rows, owner = np.concatenate(members), np.concatenate(owners)
    sizes = np.bincount(owner, minlength=nodes)
    shards = np.split(rows[np.argsort(owner, kind="stable")], np.cumsum(sizes)[:-1])
    if settings.dirichlet is not None:
        _top_up(shards, settings.min_samples, random)
    elif not sizes.all():
        raise InputError(
            f"{len(labels)} training samples leave {np.sum(sizes == 0)} of {nodes} nodes with none at "
            f"task.classes_per_node = {settings.classes_per_node}. Use fewer nodes or more data"
        )
    return [np.sort(shard) for shard in shards]


def _by_class(members: list[np.ndarray], nodes: int, classes_per_node: int) -> list[np.ndarray]:
    classes = len(members)
    if nodes * classes_per_node < classes:
        raise InputError(
            f"task.classes_per_node = {classes_per_node} on {nodes} node{'s' * (nodes > 1)} leaves some of the "
            f"{classes} classes with no holder. Raise it to {-(-classes // nodes)}, add nodes, or set task.dirichlet"
        )
    seats = np.repeat(np.arange(nodes), min(classes_per_node, classes))  # classes take the seats in turn
    return [np.resize(seats[label::classes], len(rows)) for label, rows in enumerate(members)]


def _drawn_counts(samples: int, nodes: int, concentration: float, random: np.random.Generator) -> np.ndarray:
    ends = np.rint(np.cumsum(random.dirichlet(np.full(nodes, concentration))) * samples).astype(np.int64)
    return np.diff(ends, prepend=0)


def _top_up(shards: list[np.ndarray], min_samples: int, random: np.random.Generator) -> None:
    """Fill each small shard from whichever shard is then the largest."""
    samples = sum(map(len, shards))
    if samples < len(shards) * min_samples:
        raise InputError(
            f"task.min_samples = {min_samples} on {len(shards)} nodes needs {len(shards) * min_samples} training "
            f"samples, and there are {samples}. Lower it, or use fewer nodes"
        )
    donors = [(-len(shard), node) for node, shard in enumerate(shards) if len(shard) > min_samples]
    for _, donor in donors:
        random.shuffle(shards[donor])
    heapq.heapify(donors)
    for node in range(len(shards)):
        while (lacking := min_samples - len(shards[node])) > 0:
            donor = donors[0][1]
            given, shards[donor] = np.split(shards[donor], [min(lacking, len(shards[donor]) - min_samples)])
            shards[node] = np.concatenate([shards[node], given])
            heapq.heapreplace(donors, (-len(shards[donor]), donor))
