"""Groups bursts, time-lapses and near-copies. Their members look alike, so splitting them would flatter validation.

Samples of one class are linked by their times, by their appearance, or by appearance and order together. Likeness is
judged against what else the node holds, since a fixed camera makes all of its pictures alike.
"""

import numpy as np

from sunfed.data import neighbours
from sunfed.data.dataset import members_of_classes
from sunfed.data.neighbours import distances
from sunfed.data.signatures import appearance, are_pictures

# A run is the files with no gap in time over GAP_S. It is a burst, or else the time that they were copied.
GAP_S, FASTEST_FRAME_S = 10.0, 0.1
FEWEST_IN_COPY, FEWEST_IN_SLOW_COPY, LONGEST_BURST, MOST_CLASSES_IN_BURST = 11, 50, 200, 2
VISIT_S = 1800.0  # a fixed camera's pictures that are further apart show different events

# Distances in appearance.
COPY, SAME_BACKGROUND, UNRELATED = 0.2, 0.5, 0.8
STANDS_OUT, IN_CROWD = 0.65, 0.38  # a near-copy's distance, as shares of that to other classes and to the crowd
MOSTLY_BURSTS = 0.4

# Frames in order of name or time. Shares are of the distance between unrelated frames.
WINDOW, FAR_FRAMES = 3, 64
ORDERED = 0.75  # the share under which the usual step shows that the order means something
FOLLOWS = 0.8  # the share under which two frames show one scene
ACROSS_SERIES = 0.6  # shrinks that where the names already tell the events apart
STEPS_TO_UNRELATED = 4  # where the usual step is short, a jump of this many is another scene
DRIFTS = 0.8  # a moving scene's step, as a share of the distance beyond the window
LONGEST_CHAIN = 64

# Arrays: shares of the usual distance between samples, and of a feature's standard deviation.
ARRAY_COPY, FEATURE_COPY = 0.2, 0.35
LEAST_COPIED = 0.04  # a smaller share of near-copies moves no figure enough to pay for the search
FEWEST_FEATURES = 8  # with fewer, independent samples lie as close as copies


def groups(signatures: np.ndarray, times_s: np.ndarray, labels: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Name each sample's group by its first member. Samples are in the order of their names; NaN is no time."""
    if len(labels) < 2:
        return np.arange(len(labels))
    if not are_pictures(signatures):
        return _array_groups(signatures, labels)
    shown, points = appearance(signatures)
    bursts, taken_s = _bursts(points, times_s, labels)
    at = np.flatnonzero(shown)
    pairs, radii = bursts[:, :0], np.zeros(len(labels))
    if len(at) > 1:
        pairs, radii[at] = _alike(points[at], times_s[at], taken_s[at], labels[at], series[at])
    return _joined(points, bursts, at[pairs], radii, LONGEST_CHAIN)


def _array_groups(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    spread = points.std(axis=0, dtype=np.float64)
    points, spread = points[:, spread > 0], spread[spread > 0]
    if len(spread) < FEWEST_FEATURES:
        return np.arange(len(labels))
    usual = np.sqrt(2 * np.square(spread).sum())
    points, spread = ((points - points.mean(axis=0)) / usual).astype(np.float32), spread / usual
    if neighbours.share_with_neighbour(points, ARRAY_COPY) < LEAST_COPIED:
        return np.arange(len(labels))
    near = neighbours.search(points, labels, ARRAY_COPY)
    one, other = near.pairs
    # Most features must agree, or one with a large unit would decide alone.
    agree = (np.abs(points[one] - points[other]) < FEATURE_COPY * spread).mean(axis=1) > 0.5
    apart = distances(points, near.pairs) < STANDS_OUT * near.other_class[near.pairs].min(axis=0)
    return _joined(points, near.pairs[:, :0], near.pairs[:, agree & apart], np.full(len(labels), ARRAY_COPY), 1)


def _bursts(points: np.ndarray, times_s: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs that were taken together, and the times with NaN for those that show a copy."""
    timed = np.flatnonzero(np.isfinite(times_s))
    order = timed[np.argsort(times_s[timed], kind="stable")]
    pairs, taken_s = [np.zeros((2, 0), np.int64)], times_s.copy()
    for run in np.split(order, np.flatnonzero(np.diff(times_s[order]) > GAP_S) + 1):
        if len(run) < 2:
            continue
        by_class = run[np.argsort(labels[run], kind="stable")]
        steps = _lagged(by_class, 1)[:, np.diff(labels[by_class]) == 0]
        if len(run) >= FEWEST_IN_COPY and (
            np.ptp(times_s[run]) < FASTEST_FRAME_S * (len(run) - 1)
            or len(np.unique(labels[run])) > MOST_CLASSES_IN_BURST
            or (len(run) >= FEWEST_IN_SLOW_COPY and np.median(distances(points, steps)) > UNRELATED)
        ):
            taken_s[run] = np.nan
        elif len(run) <= LONGEST_BURST:
            pairs.append(steps)
    return np.hstack(pairs), taken_s


def _alike(
    points: np.ndarray, times_s: np.ndarray, taken_s: np.ndarray, labels: np.ndarray, series: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of pictures that seem to show one event, and the distance within which each has its copies."""
    near = neighbours.search(points, labels, UNRELATED)
    for share in (IN_CROWD, STANDS_OUT):
        radii = np.minimum(STANDS_OUT * near.other_class, np.maximum(COPY, share * near.crowd))
        found = [near.pairs[:, distances(points, near.pairs) < radii[near.pairs].min(axis=0)]]
        # Independent pictures would chain at the wider radius, so it is only for a node whose pictures come in bursts.
        if len(np.unique(found[0])) < MOSTLY_BURSTS * len(points):
            break
    for by_name in members_of_classes(labels):
        by_time = by_name[np.argsort(times_s[by_name], kind="stable")]
        # Copied files may be in order of camera, so only frames not far off show what an unrelated one looks like.
        far = len(by_name) if np.isfinite(taken_s[by_name]).all() else FAR_FRAMES
        in_time = _unrelated_distance(points, by_time, far, near.other_class)
        in_name = _unrelated_distance(points, by_name, FAR_FRAMES, near.other_class)
        found.append(named := _short_series(series, by_name) if in_name else near.pairs[:, :0])
        share = ACROSS_SERIES if named.shape[1] > len(by_name) / 2 else 1
        found += [_scenes(points, order, share * gap) for order, gap in ((by_time, in_time), (by_name, in_name)) if gap]
    pairs = np.hstack(found)
    fixed_camera = near.other_class[pairs].max(axis=0) < SAME_BACKGROUND
    return pairs[:, ~(fixed_camera & (np.abs(taken_s[pairs[0]] - taken_s[pairs[1]]) > VISIT_S))], radii


def _unrelated_distance(points: np.ndarray, order: np.ndarray, far: int, other_class: np.ndarray) -> float | None:
    """Return the usual distance between frames `far` apart, if neighbours in this order are clearly closer."""
    if len(order) < 4 * WINDOW:
        return None
    far = min(far, len(order) // 2)
    # The lower quartile tells where only some of a class is bursts.
    step, later, unrelated = (
        np.quantile(distances(points, _lagged(order, *lags)), (0.25, 0.5))
        for lags in ([1], [WINDOW + 1], [far, far * 3 // 4])
    )
    # Frames that share only a background are as near to other classes, and no nearer for being next to each other.
    beyond_background = (step < np.quantile(other_class[order].clip(max=2), (0.25, 0.5))) | (step < DRIFTS * later)
    return float(unrelated[1]) if ((step < ORDERED * unrelated) & beyond_background).any() else None


def _scenes(points: np.ndarray, order: np.ndarray, unrelated: float) -> np.ndarray:
    """Pair the frames that are close in order and in appearance, and each with the more alike of its two sides."""
    pairs, steps = _lagged(order, *range(1, WINDOW + 1)), _lagged(order, 1)
    step = distances(points, steps)
    unrelated = np.clip(STEPS_TO_UNRELATED * np.median(step), unrelated / 2, unrelated)
    longest_step = (step > np.append(step[1:], np.inf)) & (step > np.append(np.inf, step[:-1]))
    return np.hstack(
        [pairs[:, distances(points, pairs) < FOLLOWS * unrelated], steps[:, ~longest_step & (step < unrelated)]]
    )


def _short_series(series: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Pair neighbours of one series. A long series, or the only one, is a camera's counter and not an event."""
    _, number, sizes = np.unique(series[order], return_inverse=True, return_counts=True)
    short = (sizes[number[1:]] <= LONGEST_CHAIN) & (len(sizes) > 1)
    return _lagged(order, 1)[:, short & (np.diff(number) == 0)]


def _lagged(order: np.ndarray, *lags: int) -> np.ndarray:
    return np.hstack([(order[:-lag], order[lag:]) for lag in lags])


def _joined(points: np.ndarray, certain: np.ndarray, likely: np.ndarray, radii: np.ndarray, longest: int) -> np.ndarray:
    """Join the certain pairs, and then the likely ones from the closest on.

    Likeness chains, so a group grows past `longest` only by one whose mean is within the pair's radii of its own.
    """
    if not certain.size + likely.size:
        return np.arange(len(points))
    parents, sizes, sums = list(range(len(points))), [1] * len(points), points.copy()

    def first_member(sample: int) -> int:
        while parents[sample] != sample:
            parents[sample] = parents[parents[sample]]
            sample = parents[sample]
        return sample

    pairs = np.hstack([certain, likely[:, np.argsort(distances(points, likely), kind="stable")]])
    for number, pair in enumerate(zip(*pairs.tolist(), strict=True)):
        one, other = sorted(map(first_member, pair))
        if one != other and (
            number < certain.shape[1]
            or sizes[one] + sizes[other] <= longest
            or np.linalg.norm(sums[one] / sizes[one] - sums[other] / sizes[other]) < min(radii[pair[0]], radii[pair[1]])
        ):
            parents[other] = one
            sizes[one] += sizes[other]
            sums[one] += sums[other]
    return np.array([first_member(sample) for sample in range(len(points))])
