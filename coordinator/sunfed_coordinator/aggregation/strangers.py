"""What a head needs to tell a frame that fits no class."""

from collections.abc import Mapping, Sequence

import numpy as np

from sunfed.runtime.arrays import unit
from sunfed.tensors import head
from sunfed.tensors.codec import Tensors
from sunfed_coordinator.aggregation.lda import Pooled
from sunfed_coordinator.aggregation.screening import Site

# Below the cosine that a class's samples are expected to have. One known sample in twenty lies 0.10 to 0.16 below it.
MARGIN = 0.15


def limits(total: Pooled, classes: Sequence[str], sites: Sequence[Site], seen: Mapping[str, float]) -> Tensors:
    """A class's limit suits the site where it looks least usual. `seen` has low cosines of the desk's own pictures."""
    position = {name: at for at, name in enumerate(total.classes)}
    centres = unit(total.means)
    spare = total.counts.sum() - len(total.classes)
    least = np.array([seen.get(name, 1.0) if spare >= 2 else -1.0 for name in total.classes])
    scatter = np.trace(total.covariance) * total.counts.sum() / max(spare, 1)
    groups = np.zeros(len(position))
    for site in sites:
        groups[[position[name] for name in site.classes]] += site.groups
    for site in sites:
        rows = np.array([position[name] for name in site.classes], int)
        # A mean of few samples is longer by its own noise, and so is nearer to the centre that it is part of.
        squares = np.square(site.means).sum(axis=1) + scatter * (1 - 1 / site.groups)
        length = np.sqrt(squares if site.noise is None else squares.clip(min=scatter))
        own_noise = scatter / groups[rows]
        along = np.sum(site.means * total.means[rows], axis=1) - own_noise
        expected = along / (length * np.linalg.norm(total.means[rows], axis=1) + 1e-30)
        least[rows] = np.minimum(least[rows], expected - MARGIN)
    order = [position[name] for name in classes]
    return {head.CENTRES: centres[order].astype(np.float16), head.LEAST_COSINE: least[order].astype(np.float32)}
