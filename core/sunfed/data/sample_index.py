"""Gives each sample a key from its content, and a split that it keeps for ever, however it is moved or relabelled."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sunfed.data import bursts
from sunfed.data.dataset import UNREADABLE, Dataset
from sunfed.tensors.codec import Tensors

log = logging.getLogger(__name__)

TRAIN, VALIDATION, TEST = 0, 1, 2


class Samples(NamedTuple):
    rows: np.ndarray
    keys: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    groups: np.ndarray  # equal for the samples of one burst or one set of near-copies

    def where(self, chosen: np.ndarray) -> "Samples":
        return Samples(*(column[chosen] for column in self))

    def training(self) -> "Samples":
        return self.where(self.splits == TRAIN)

    def held_out(self) -> "Samples":
        return self.where(self.splits != TRAIN)


class SampleIndex(NamedTuple):
    """An entry for each file ever seen. Its stamp saves reading the file again."""

    stamps: np.ndarray = np.zeros(0, np.uint64)
    keys: np.ndarray = np.zeros(0, np.uint64)
    times_s: np.ndarray = np.zeros(0)
    splits: np.ndarray = np.zeros(0, np.int8)

    def pack(self) -> Tensors:
        return self._asdict()

    def samples(self, data: Dataset, rows: np.ndarray) -> Samples:
        """Those of `rows` that are entered and readable, each content once."""
        entries = find(self.stamps, data.stamps(rows))
        rows, entries = rows[entries >= 0], entries[entries >= 0]
        groups = bursts.groups(self.times_s[entries], data.labels[rows])
        found = Samples(rows, self.keys[entries], data.labels[rows], self.splits[entries], groups)
        found = found.where(found.keys != UNREADABLE)
        _, first, alike = np.unique(found.keys, return_index=True, return_inverse=True)
        disputed = np.flatnonzero(found.labels != found.labels[first][alike])
        for at in disputed[:10]:
            names = data.describe(found.rows[first[alike[at]]]), data.describe(found.rows[at])
            log.warning("Skipping %s and %s: they are one sample under two classes. Delete the wrong one", *names)
        return found.where(np.setdiff1d(first, first[alike[disputed]]))

    def extended(self, data: Dataset, rows: np.ndarray, shares: Sequence[float]) -> "SampleIndex":
        """Enter the new ones of `rows`, holding out `shares` of each class for validation and for test."""
        stamps = data.stamps(rows)
        entries = find(self.stamps, stamps)
        if not (new := entries < 0).any():
            return self
        keys, times_s = np.empty(len(rows), np.uint64), np.empty(len(rows))
        keys[new], times_s[new] = data.identify(rows[new])
        keys[~new], times_s[~new] = self.keys[entries[~new]], self.times_s[entries[~new]]
        known, splits = find(self.keys, keys), np.full(len(rows), -1, np.int8)
        splits[known >= 0], times_s[known >= 0] = self.splits[known[known >= 0]], self.times_s[known[known >= 0]]
        _, first, alike = np.unique(keys, return_index=True, return_inverse=True)
        fresh = np.sort(first[keys[first] != UNREADABLE])
        splits[fresh] = _assigned(splits[fresh], keys[fresh], times_s[fresh], data.labels[rows[fresh]], shares)
        # A deleted sample stays entered, so that it has the same split if it comes back.
        absent = ~np.isin(self.keys, keys) & (self.keys != UNREADABLE)
        present = stamps, keys, times_s, splits[first][alike]
        return SampleIndex(*(np.concatenate([old[absent], column]) for old, column in zip(self, present, strict=True)))

    def without(self, keys: np.ndarray) -> "SampleIndex":
        """Mark samples as unreadable, until their files change. One that was only moved must still find its split."""
        gone = np.isin(self.keys, keys)
        marked = self._replace(keys=np.where(gone, np.uint64(UNREADABLE), self.keys))
        absent = self._replace(stamps=~self.stamps)
        return SampleIndex(*(np.concatenate([column, old[gone]]) for column, old in zip(marked, absent, strict=True)))


def find(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the position of each wanted value among the known ones, or -1."""
    if not len(known):
        return np.full(len(wanted), -1)
    order = np.argsort(known)
    at = order[np.searchsorted(known, wanted, sorter=order).clip(max=len(known) - 1)]
    return np.where(known[at] == wanted, at, -1)


def _assigned(
    splits: np.ndarray, keys: np.ndarray, times_s: np.ndarray, labels: np.ndarray, shares: Sequence[float]
) -> np.ndarray:
    """Fill in the splits that are -1, a whole burst at a time. Quotas give even a rare class its validation."""
    group = bursts.groups(times_s, labels)
    by_group = np.full(len(group), -1, np.int8)
    by_group[group[splits >= 0]] = splits[splits >= 0]
    splits = np.where(splits >= 0, splits, by_group[group])
    totals = np.bincount(labels)
    lacking = [
        (share * totals - np.bincount(labels[splits == split], minlength=len(totals))).tolist()
        for split, share in enumerate(shares, VALIDATION)
    ]
    open_groups, sizes = np.unique(group[splits < 0], return_counts=True)
    shuffled = np.argsort(keys[open_groups])
    for leader, size in zip(open_groups[shuffled].tolist(), sizes[shuffled].tolist(), strict=True):
        label, by_group[leader] = labels[leader], TRAIN
        for split, room in enumerate(lacking, VALIDATION):
            if room[label] >= size / 2:
                room[label] -= size
                by_group[leader] = split
                break
    return np.where(splits >= 0, splits, by_group[group])
