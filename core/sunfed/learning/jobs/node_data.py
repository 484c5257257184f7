"""What a node's jobs all need to know of its samples."""

import math
from pathlib import Path

import numpy as np

from sunfed.config.privacy import PrivacySettings
from sunfed.config.task import FOLDER_TASKS, Shard, TaskSettings, folder_fault
from sunfed.data.bursts import LONGEST_BURST
from sunfed.data.disclosure import DisclosureLog, next_change
from sunfed.data.images import class_folders
from sunfed.data.sample_index import SampleIndex, Samples
from sunfed.errors import DataUnavailable
from sunfed.learning.features.cache import FeatureCache
from sunfed.learning.features.source import FeatureSource
from sunfed.learning.jobs.context import JobContext
from sunfed.protocol.jobs import DataSummary, GenerationUploads


def summarise_data(
    context: JobContext,
    shard: Shard | None,
    index: str | None,
    books: tuple[GenerationUploads, ...],
    width: int | None,
    least: PrivacySettings,
) -> DataSummary:
    """`width` is the number of features, if the model has generations."""
    classes, samples = context.dataset("train").classes, context.samples(shard, index)
    training, held_out = samples.training(), samples.held_out()
    group_sizes = np.unique(training.groups, return_counts=True)[1]
    summary = DataSummary(
        samples=len(training.rows),
        held_out=len(held_out.rows),
        independent=int(independent_samples(training, len(classes)).sum()),
        near_copies=int(group_sizes[group_sizes > LONGEST_BURST].sum()),
        classes=tuple(classes[label] for label in np.unique(samples.labels)),
        ledger=index,
        books=books,
        picture_pixels=context.dataset("train").picture_pixels(samples.rows),
    )
    if not width:
        return summary
    change = first = next_change(
        DisclosureLog(), training, classes, lambda keys: np.zeros(len(keys), bool), math.inf, least
    )
    unseen_held_out, lost = len(held_out.rows), 0
    if books:
        cache, releases = context.cache(shard, books[0].generation, width), disclosure_log(context, books[0])
        change = next_change(releases, training, classes, cache.has, math.inf, least)
        lost = len(uncached(cache, releases, training, classes).rows)
        unseen_held_out -= int(cache.has(held_out.keys).sum())
    return summary.changed(
        releasable=first.size,
        backlog=change.size + lost,
        unseen=change.unseen + lost,
        unseen_held_out=unseen_held_out,
        held_back=change.held_back,
        lacking=change.lacking,
    )


def forget_unreadable(context: JobContext, index: str | None, features: FeatureSource) -> str | None:
    if not len(features.unreadable):
        return index
    require_data(context.worker_config.task, filled=True)
    entries: SampleIndex = context.ledger(index).without(features.unreadable)
    features.unreadable = features.unreadable[:0]
    return context.keep(entries.pack()).digest


def require_data(task: TaskSettings, filled: bool) -> None:
    """A disk that is away must not pass for deleted or damaged files. It may leave an empty folder behind."""
    if task.data is None:
        return
    folder, fault = Path(task.data), folder_fault(task.data)
    if (
        filled
        and not fault
        and not any(class_folders(folder / "train") if task.name in FOLDER_TASKS else folder.iterdir())
    ):
        fault = f"the training data in {folder} has gone. Mount its disk, or put the data back"
    if fault:
        raise DataUnavailable(fault)


def uncached(cache: FeatureCache, releases: DisclosureLog, training: Samples, classes: tuple[str, ...]) -> Samples:
    """Released samples whose features must be computed again, since the head trains on the cache alone."""
    covered = training.where(releases.covers(training, classes))
    return covered.where(cache.fillable(covered.keys))


def disclosure_log(context: JobContext, uploads: GenerationUploads) -> DisclosureLog:
    return DisclosureLog.unpack(context.read(uploads.releases))


def independent_samples(samples: Samples, classes: int) -> np.ndarray:
    """For each class, Kish's effective sample size: a burst is worth one sample, and a flood drowns the rest."""
    cells, sizes = np.unique(samples.groups.astype(np.int64) * classes + samples.labels, return_counts=True)
    labels = cells % max(classes, 1)
    totals, squares = np.bincount(labels, sizes, classes), np.bincount(labels, sizes**2, classes)
    return np.rint(totals**2 / np.maximum(squares, 1)).astype(np.int64)
