"""Groups frames that were taken together. They look alike, so splitting them would flatter validation."""

import numpy as np

GAP_S = 10.0
# Files' times may show a copy instead. That is a run faster than any camera, longer than any burst, or a whole class.
FASTEST_FRAME_S, FEWEST_IN_COPY = 0.02, 11
LONGEST_BURST, FEWEST_IN_WHOLE_CLASS = 200, 50
BLOCKS = 20  # such a run is cut into stretches of neighbours by name, as the frames of a video would be


def groups(times_s: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Name each sample's group by one of its members. Samples are in the order of their names; NaN is no time."""
    group = np.arange(len(labels))
    timed = np.flatnonzero(np.isfinite(times_s))
    order = timed[np.argsort(times_s[timed], kind="stable")]
    class_sizes = np.bincount(labels)
    for run in np.split(order, np.flatnonzero(np.diff(times_s[order]) > GAP_S) + 1):
        if len(run) < 2:
            continue
        frame_s = (times_s[run[-1]] - times_s[run[0]]) / len(run)
        present, counts = np.unique(labels[run], return_counts=True)
        whole_class = ((counts == class_sizes[present]) & (counts >= FEWEST_IN_WHOLE_CLASS)).any()
        if not (len(run) > LONGEST_BURST or whole_class or (len(run) >= FEWEST_IN_COPY and frame_s < FASTEST_FRAME_S)):
            group[run] = run[0]
            continue
        for label in present:
            members = np.sort(run[labels[run] == label])
            for block in np.array_split(members, min(BLOCKS, len(members))):
                group[block] = block[0]
    return group
