"""Decides which samples a node's statistics may cover next.

An upload holds the statistics of all that the node has released, and replaces the one before, so nothing can count
twice. Whoever has two uploads can subtract them. So any two differ in no samples or in many, and so does each class.
That holds across generations too, since one's features are much like the next's.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sunfed.config.privacy import PrivacySettings
from sunfed.data.dataset import key_of, ranks_in_class
from sunfed.data.sample_index import Samples
from sunfed.tensors.codec import CLASSES, Tensors, pack_names, unpack_names

NEVER = np.iinfo(np.int32).max


class DisclosureLog(NamedTuple):
    """An entry for each time that a sample went in, with the numbers of the uploads that added and removed it."""

    classes: tuple[str, ...] = ()
    keys: np.ndarray = np.zeros(0, np.uint64)
    labels: np.ndarray = np.zeros(0, np.int64)
    added: np.ndarray = np.zeros(0, np.int32)
    removed: np.ndarray = np.zeros(0, np.int32)

    @classmethod
    def unpack(cls, arrays: Tensors) -> "DisclosureLog":
        return cls(tuple(unpack_names(arrays[CLASSES])), *(arrays[name] for name in cls._fields[1:]))

    def pack(self) -> Tensors:
        return self._asdict() | {CLASSES: pack_names(self.classes)}

    @property
    def uploads(self) -> int:
        return int(max(self.added.max(initial=0), self.removed[self.removed < NEVER].max(initial=0)))

    def followed_by(self, other: "DisclosureLog") -> "DisclosureLog":
        """This history, and then an upload of just what `other` covers now."""
        names, position = _merged(self.classes, other.classes)
        live, number = other.removed == NEVER, np.int32(self.uploads + 1)
        ended = self._replace(classes=names, removed=np.minimum(self.removed, number))
        return ended.entered(other.keys[live], position[other.labels[live]], number)

    def entered(self, keys: np.ndarray, labels: np.ndarray, number: np.int32) -> "DisclosureLog":
        new = keys, labels, np.full(len(keys), number), np.full(len(keys), NEVER, np.int32)
        return DisclosureLog(self.classes, *map(np.concatenate, zip(self[1:], new, strict=True)))

    def covers(self, samples: Samples, classes: tuple[str, ...]) -> np.ndarray:
        counted = _identities(self.keys, self.labels, self.classes)[self.removed == NEVER]
        return np.isin(_identities(samples.keys, samples.labels, classes), counted)


class Change(NamedTuple):
    """The next upload. Its samples' labels are positions in `after.classes`; a row of -1 is a file that is gone."""

    add: Samples
    remove: Samples
    afresh: bool  # start from nothing, because a sample to be taken out is neither here nor cached
    unseen: int  # forward passes needed
    size: int
    held_back: tuple[str, ...]
    lacking: tuple[int, ...]  # the further samples that each of those needs
    after: DisclosureLog


def next_change(
    releases: DisclosureLog,
    wanted: Samples,
    classes: tuple[str, ...],
    is_cached: Callable[[np.ndarray], np.ndarray],
    max_unseen: float,
    least: PrivacySettings,
) -> Change:
    """Plan within `max_unseen` forward passes. As many as the plan without a limit needs give that very plan."""
    names, position = _merged(releases.classes, classes)
    wanted = wanted._replace(labels=position[wanted.labels])
    # One table of every (sample, class) that is wanted or was ever released.
    keys, labels = np.concatenate([wanted.keys, releases.keys]), np.concatenate([wanted.labels, releases.labels])
    identities, first, index = np.unique(_identities(keys, labels, names), return_index=True, return_inverse=True)
    rows = np.concatenate([wanted.rows, np.full(len(releases.keys), -1)])[first]
    table = Samples(rows, keys[first], labels[first], np.zeros(len(first), np.int8), first)
    entries, want, cached = index[len(wanted.keys) :], rows >= 0, is_cached(table.keys)

    def upload(number: int) -> np.ndarray:
        covered = np.zeros(len(identities), bool)
        covered[entries[(releases.added <= number) & (number < releases.removed)]] = True
        return covered

    def settled(target: np.ndarray) -> np.ndarray:
        # While samples only go in, the latest upload is the nearest, and the others need no look.
        ever_removed = (releases.removed < NEVER).any() or (now & ~target).any()
        numbers = range(releases.uploads + 1) if ever_removed else [releases.uploads]
        while True:
            target = _thinned(target, now, table.labels, lambda: map(upload, numbers), least)
            permitted = _permitted(target, now, table.labels, lambda: map(upload, numbers), least)
            # A relabelled sample joins its new class only when it can leave its old one.
            if not (doubled := permitted & ~now & np.isin(table.keys, table.keys[permitted & now])).any():
                return permitted
            target = target & ~doubled

    def planned(affordable: np.ndarray, passes: float) -> tuple[np.ndarray, bool]:
        target = settled(_large_enough(affordable, table.labels, least))
        afresh = bool((now & ~target & ~cached).any())
        if afresh and ((target & ~cached & ~want).any() or (target & ~cached).sum() > passes):
            return settled(_large_enough(affordable | (now & ~cached), table.labels, least)), False
        return target, afresh

    now = upload(releases.uploads)
    target, afresh = planned(want, math.inf)
    if (target & ~cached & (afresh | ~now)).sum() > max_unseen:
        # A short budget goes only to samples that a full one would release. Classes take turns, in releasable blocks.
        needed = np.flatnonzero(target & ~now & ~cached)
        turns = np.lexsort((table.labels[needed], ranks_in_class(table.labels[needed]) // least.class_samples))
        affordable = want & (now | cached)
        affordable[needed[turns][: int(max_unseen)]] = True
        target, afresh = planned(affordable, max_unseen)
    add, remove, number = target & ~now, now & ~target, np.int32(releases.uploads + 1)
    removed = np.where(remove[entries], np.minimum(releases.removed, number), releases.removed)
    after = releases._replace(classes=names, removed=removed).entered(table.keys[add], table.labels[add], number)
    size = int((add | remove).sum())
    labels, waiting = np.unique(table.labels[want != target], return_counts=True)
    held_back, lacking = tuple(names[label] for label in labels), _lacking(waiting, size, least)
    if afresh:
        add, remove = target, np.zeros_like(target)
    return Change(
        table.where(add), table.where(remove), afresh, int((add & ~cached).sum()), size, held_back, lacking, after
    )


def _lacking(waiting: np.ndarray, going: int, least: PrivacySettings) -> tuple[int, ...]:
    """A class needs enough changes of its own, and with the others' that are ready they must fill an upload."""
    ready = np.where(waiting >= least.class_samples, waiting, 0)
    needed = np.maximum(least.class_samples, least.upload_samples - going - (ready.sum() - ready))
    return tuple((needed - waiting).clip(min=1).tolist())


def _large_enough(target: np.ndarray, labels: np.ndarray, least: PrivacySettings) -> np.ndarray:
    """A class or a node that deletions leave too small goes out whole."""
    target = target & (np.bincount(labels, target)[labels] >= least.class_samples)
    return target & (target.sum() >= least.upload_samples)


def _thinned(
    target: np.ndarray,
    now: np.ndarray,
    labels: np.ndarray,
    earlier: Callable[[], Iterator[np.ndarray]],
    least: PrivacySettings,
) -> np.ndarray:
    """Put off a few of the samples to be added, so that nearness to an earlier upload need not hold back the rest."""
    while True:
        size = target.sum()
        for covered in earlier():
            differing = np.bincount(labels, target != covered).astype(np.int64)
            lacking = np.where(differing > 0, least.class_samples - differing, 0)
            near = lacking > 0 if (lacking > 0).any() else (differing > 0) & (differing.sum() < least.upload_samples)
            if not near.any():
                continue
            new = target & ~now
            # Become equal to that upload if it can be. If files have gone since, move away from it.
            if not (put_off := new & ~covered & near[labels]).any():
                if not (lacking > 0).any():
                    fullest = np.bincount(labels, new).argmax()
                    lacking[fullest] = max(least.class_samples, least.upload_samples - differing.sum())
                put_off[new] = ranks_in_class(labels[new]) < lacking[labels[new]]
            target = target & ~put_off
        if target.sum() == size:
            return target


def _permitted(
    target: np.ndarray,
    now: np.ndarray,
    labels: np.ndarray,
    earlier: Callable[[], Iterator[np.ndarray]],
    least: PrivacySettings,
) -> np.ndarray:
    """Leave as it is now each class that would come too near an earlier upload, or everything if the whole would."""
    for covered in earlier():
        differing = np.bincount(labels, target != covered)
        target = np.where(((differing > 0) & (differing < least.class_samples))[labels], now, target)
    return now if any(0 < (target != covered).sum() < least.upload_samples for covered in earlier()) else target


def _merged(known: tuple[str, ...], classes: tuple[str, ...]) -> tuple[tuple[str, ...], np.ndarray]:
    """Return all the names, and the position of each of `classes` among them."""
    position = {name: at for at, name in enumerate(dict.fromkeys(known + classes))}
    return tuple(position), np.array([position[name] for name in classes], np.int64)


def _identities(keys: np.ndarray, labels: np.ndarray, classes: tuple[str, ...]) -> np.ndarray:
    return keys ^ np.array([key_of(name.encode()) for name in classes], np.uint64)[labels]
