"""Figures of the staged course that planner, worker and coordinator must agree on."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

# Statistics over a handful of samples expose them, so by default two uploads differ in none or in at least this many.
MIN_UPLOAD_SAMPLES = 64
MIN_CLASS_SAMPLES = 16

DIRECTION_SAMPLES = 32  # behind each direction in a node's statistics
GROUP_SAMPLES = 12  # the most that a burst, or a set of near-copies, counts for in the fleet's statistics

HEAD_WIDTH = 256
HEAD_SAMPLES = 1000  # behind one node's gradient

# With few classes on each node, frequent small exchanges gain more than long local training.
TUNING_BATCH, TUNING_SAMPLES = 32, 160


def sketch_rank(samples: int, width: int) -> int:
    """The directions in a node's statistics. Each must rest on many samples, or it would point at one of them."""
    return min(samples // DIRECTION_SAMPLES, most_directions(width))


def most_directions(width: int) -> int:
    return min(max(64, width // 8), width)


def lookalikes(classes: Iterable[str]) -> list[str]:
    """Warn of each group of names that differ only in case, spaces, hyphens, underscores or the coding of accents."""
    groups = defaultdict(list)
    for name in sorted(classes):
        plain = unicodedata.normalize("NFKC", name).casefold()  # macOS writes an accent as a character of its own
        groups[" ".join(plain.replace("_", " ").replace("-", " ").split())].append(repr(name))
    return [
        f"{' and '.join(names)} count as different classes; rename the folders if they are one"
        for names in groups.values()
        if len(names) > 1
    ]
