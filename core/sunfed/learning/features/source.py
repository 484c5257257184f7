"""One backbone's features for a set of samples: from the cache where it has them, else computed and cached."""

from collections.abc import Callable, Iterator

import numpy as np

from sunfed.data.sample_index import Samples, find
from sunfed.learning.features.cache import DamagedSegment, FeatureCache, widen
from sunfed.learning.schedule import Stop
from sunfed.runtime.arrays import narrowed

SLAB = 1024  # samples at a time: all that a power cut can cost, and all that is in memory

# From rows, to batches of the rows that could be read and their features.
Extract = Callable[[np.ndarray], Iterator[tuple[np.ndarray, np.ndarray]]]
# From keys, to the positions of those that were classified as frames and their features.
Served = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class FeatureSource:
    def __init__(self, extract: Extract, cache: FeatureCache | None, served: Served | None = None) -> None:
        self._extract, self.cache, self._served = extract, cache, served
        self.stopped = False
        self.computed = 0
        self.unreadable = np.zeros(0, np.uint64)  # keys

    def is_cached(self, keys: np.ndarray) -> np.ndarray:
        return self.cache.has(keys) if self.cache else np.zeros(len(keys), bool)

    def slabs(self, samples: Samples, stop: Stop | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield positions in `samples`, and their features. Cached or not, a sample gives the same values."""
        missing = samples.rows >= 0  # the features of a deleted sample cannot be computed again
        for at, features in self._cached_slabs(samples.keys):
            missing[at] = False
            yield at, features
        unknown = np.flatnonzero(missing)
        for start in range(0, len(unknown) if self._served else 0, SLAB):
            assert self._served and self.cache
            found, narrow = self._served(samples.keys[unknown[start : start + SLAB]])
            if len(at := unknown[start + found]):
                self.cache.add(samples.keys[at], narrow)
                missing[at] = False
                yield at, widen(narrow)
        unknown = np.flatnonzero(missing)
        for start in range(0, len(unknown), SLAB):
            asked, batches = unknown[start : start + SLAB], []
            for batch in self._extract(samples.rows[asked]):
                batches.append(batch)
                self.computed += len(batch[0])
                done = start + sum(len(rows) for rows, _ in batches)
                if stop and done < len(unknown) and stop(done / len(unknown)):
                    self.stopped = True
                    break
            read, got = asked, np.concatenate([asked[:0], *(rows for rows, _ in batches)])
            if len(got) < len(asked):
                read = asked[find(samples.rows[asked], got)]
                if not self.stopped:
                    self.unreadable = np.concatenate([self.unreadable, samples.keys[np.setdiff1d(asked, read)]])
            if batches:
                features = np.concatenate([values for _, values in batches])
                if self.cache:
                    narrow = narrowed(features)
                    self.cache.add(samples.keys[read], narrow)
                    features = widen(narrow)
                yield read, features
            if self.stopped:
                return

    def _cached_slabs(self, keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        left = np.flatnonzero(self.is_cached(keys))
        while self.cache and len(left):
            try:
                features = self.cache.read(keys[left[:SLAB]])
            except DamagedSegment:
                left = left[self.cache.has(keys[left])]
            else:
                yield left[:SLAB], features
                left = left[SLAB:]
