"""Finds the nodes whose statistics cannot be right, by setting each against all the others.

Nothing here depends on who reported first, and every node is judged again whenever any statistics change. A site that
only looks different passes: its features move together, and none of its classes lands on another class.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sunfed.formatting import some
from sunfed.tensors.sketch import Sketch

FEWEST_VOTERS = 3
SCALE_RATIO = 30.0  # a node's variance may differ from the median by this factor
LEAST_REST = 0.03  # of the median share of variance that lies outside a node's few directions
# A class mean is taken for another class's when its squared distance to that is below this share of that to its own.
NEARER = 0.4
LEAST_WORTH = 8  # in samples, of a noisy mean that is judged
MOST_OUTVOTED = 0.34  # share of the nodes


class Site(NamedTuple):
    """What screening keeps of a node's statistics."""

    classes: tuple[str, ...]
    groups: np.ndarray
    means: np.ndarray
    variance: np.ndarray
    rest_share: float | None  # None if it tells nothing: noise hides most directions, and many leave no rest
    noise: np.ndarray | None = None  # as declared. `groups` are then what the noisy means are worth

    @classmethod
    def of(cls, sketch: Sketch) -> "Site":
        groups, means = sketch.less_noise(sketch.groups), sketch.means.astype(np.float32)
        is_telling = sketch.noise is None and 2 * len(sketch.directions) <= len(sketch.rest)
        rest_share = sketch.rest_share() if is_telling else None
        return cls(sketch.classes, groups, means, sketch.variance(), rest_share, sketch.noise)

    def legible(self) -> "Site":
        """Without the classes that are too noisy to be judged, or to judge others by."""
        if self.noise is None:
            return self
        kept = np.flatnonzero(self.groups >= LEAST_WORTH)
        classes = tuple(self.classes[at] for at in kept)
        return self._replace(classes=classes, groups=self.groups[kept], means=self.means[kept], noise=self.noise[kept])


class Verdicts(NamedTuple):
    left_out: dict[str, str]  # by node: why
    repetitive: dict[str, str]  # these count for few samples


def screen(sites: Mapping[str, Site]) -> Verdicts:
    sites = {node: legible for node, site in sites.items() if (legible := site.legible()).classes}
    left_out = {node: fault for node, site in sites.items() if (fault := _without_signal(site))}
    left_out |= _out_of_scale({node: site for node, site in sites.items() if node not in left_out})
    sound = {node: site for node, site in sites.items() if node not in left_out}
    return Verdicts(left_out | _mislabelled(sound), _repetitive(sound))


def _without_signal(site: Site) -> str:
    """This needs no other node, so it holds in a fleet of one."""
    if site.variance.sum() <= 1e-8 * np.square(site.means, dtype=np.float64).mean(axis=0).sum():
        return "all its samples give the same features. Check its sensor"
    if len(site.classes) < 2 or site.groups.sum() < 32:
        return ""
    centre = np.average(site.means, axis=0, weights=site.groups)
    # The F statistic of each feature, which is near 1 if the labels have nothing to do with the samples.
    between = site.groups @ np.square(site.means - centre) / (len(site.classes) - 1)
    varying = site.variance > 1e-3 * site.variance.mean()
    if (
        np.mean(between[varying] / site.variance[varying]) < 1.25
        and np.quantile(between[varying] / site.variance[varying], 1) < 15
    ):
        return "its classes look no different from each other. Check its sensor and its labels"
    return ""


def _out_of_scale(sites: Mapping[str, Site]) -> dict[str, str]:
    if len(sites) < FEWEST_VOTERS:
        return {}
    spreads = {node: site.variance.sum() for node, site in sites.items()}
    typical = np.exp(np.median(np.log(list(spreads.values()))))
    return {
        node: f"its features vary {np.sqrt(spread / typical):.2g} times as much as the others'. "
        "Check its sensor, and the scaling of its inputs"
        for node, spread in spreads.items()
        if not 1 / SCALE_RATIO <= spread / typical <= SCALE_RATIO
    }


def _repetitive(sites: Mapping[str, Site]) -> dict[str, str]:
    shares = {node: site.rest_share for node, site in sites.items() if site.rest_share is not None}
    if len(shares) < FEWEST_VOTERS:
        return {}
    typical = np.median(list(shares.values()))
    return {
        node: "its samples seem to be near-copies of a few, so they count for few. Check what triggers its camera"
        for node, share in shares.items()
        if share < LEAST_REST * typical and typical > 0.01
    }


def _mislabelled(sites: Mapping[str, Site]) -> dict[str, str]:
    """Leave out the worst node and look again, since its wrong means make its neighbours look wrong too."""
    sites, found = dict(sites), dict[str, str]()
    if len(sites) < FEWEST_VOTERS:
        return found
    variance = np.median([site.variance for site in sites.values()], axis=0)
    scale = (1 / np.sqrt(variance + 0.1 * variance.mean())).astype(np.float32)
    for _ in range(max(1, int(MOST_OUTVOTED * len(sites)))):
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(scale), np.float32))
        for site in sites.values():
            for name, mean in zip(site.classes, site.means, strict=True):
                sums[name] += mean * scale
        holders = Counter(name for site in sites.values() for name in site.classes)
        totals, counts = np.array(list(sums.values())), np.array([holders[name] for name in sums], np.float32)
        mistaken = {node: _mistaken(site, scale, list(sums), totals, counts) for node, site in sites.items()}
        (share, worst), (runner_up, _) = sorted(((share, node) for node, (share, _) in mistaken.items()), reverse=True)[
            :2
        ]
        if share <= 0.5 or (share == runner_up and len(sites) <= FEWEST_VOTERS):
            break
        found[worst] = f"its labels disagree with the other nodes': {some(mistaken[worst][1], 3)}. Check its folders"
        del sites[worst]
    return found


def _mistaken(
    site: Site, scale: np.ndarray, classes: list[str], totals: np.ndarray, counts: np.ndarray
) -> tuple[float, list[str]]:
    """Return the share of a node's shared classes that land on another class, and what each of them looks like."""
    position = {name: at for at, name in enumerate(classes)}
    rows, own = np.array([position[name] for name in site.classes]), site.means * scale
    totals, counts = totals.copy(), counts.copy()
    totals[rows] -= own
    counts[rows] -= 1
    shared, others = counts[rows] > 0, totals / np.maximum(counts, 1)[:, None]
    if shared.sum() < 2:
        return 0.0, []
    rows, own = rows[shared], own[shared]
    # A mean of few samples is far from everything by its own noise.
    noise = (site.variance * scale**2).sum() / site.groups[shared]
    views = [own] if len(rows) < 4 else [own, own - own.mean(axis=0) + others[rows].mean(axis=0)]  # without its look
    best: list[str] = []
    for means in views:
        distances = np.square(means).sum(axis=1)[:, None] - 2 * means @ others.T + np.square(others).sum(axis=1)
        distances = np.where(counts > 0, np.maximum(distances - noise[:, None], 0.25 * noise[:, None]), np.inf)
        nearest = distances.argmin(axis=1)
        wrong = distances.min(axis=1) < NEARER * distances[np.arange(len(rows)), rows]
        # A strange look puts many classes on one, where wrong labels put each on another.
        pairs = {classes[to]: classes[row] for row, to in zip(rows[wrong], nearest[wrong], strict=True)}
        best = max(best, [f"its {name[:40]} looks like their {other[:40]}" for other, name in pairs.items()], key=len)
    return len(best) / len(rows) - 1e-3 / len(rows), best
