"""A node's jobs over its own samples: counting them, summing their statistics, and the head's gradient."""

import logging
import math
from pathlib import Path

import numpy as np

from sunfed.config import thresholds
from sunfed.config.task import NO_DATA, Shard, TaskSettings, folder_fault
from sunfed.data.dataset import UNREADABLE
from sunfed.data.disclosure import NEVER, Change, DisclosureLog, next_change
from sunfed.data.images import class_folders
from sunfed.data.sample_index import SampleIndex, Samples
from sunfed.errors import InputError, PeerError
from sunfed.learning.features.cache import DamagedSegment, FeatureCache, keep_generations
from sunfed.learning.features.source import FeatureSource
from sunfed.learning.jobs.context import JobContext
from sunfed.learning.numpy_backend import head_gradient
from sunfed.learning.schedule import Stop
from sunfed.protocol.jobs import ComputeStatistics, DataSummary, GenerationUploads, HeadGradient, ScanData, WorkResult
from sunfed.runtime.arrays import one_blas_thread
from sunfed.tensors import head
from sunfed.tensors.codec import CLASSES, unpack_names
from sunfed.tensors.deltas import make_update
from sunfed.tensors.moments import Moments

log = logging.getLogger(__name__)

KEPT_BOOKS = 2  # the generation that serves, and the one that may follow it
FOLDER_TASKS = ("folder", "cifar10")


def survey(context: JobContext, job: ScanData, shard: Shard | None) -> DataSummary:
    task = context.worker_config.task
    _require_data(task, filled=bool(job.stock.classes) and task.name in FOLDER_TASKS)
    data, rows = context.dataset("train"), context.rows(shard)
    for warning in thresholds.lookalikes(data.classes) if shard is None else ():
        log.warning("%s", warning)
    if not job.held_out:
        labels = data.labels[data.usable(rows)]
        _require_data(task, filled=len(labels) < len(rows))
        classes = tuple(data.classes[label] for label in np.unique(labels))
        return DataSummary(samples=len(labels), classes=classes, books=job.stock.books)  # what was released stays known
    digest = job.stock.ledger if _is_intact(context, job.stock.ledger) else None
    old = context.ledger(digest)
    if (index := old.extended(data, rows, job.held_out)) is not old:
        _require_data(task, filled=UNREADABLE in index.keys)
        digest = context.keep(index.pack()).digest
    books = (_mended(context, uploads) for uploads in job.stock.books if _is_intact(context, uploads.releases))
    summary = summarise_data(context, shard, digest, tuple(books), job.features)
    if summary.held_back != job.stock.held_back and summary.held_back:
        log.info("Held back until they have more new samples: %s", ", ".join(summary.held_back[:20]))
    return summary


def summarise_data(
    context: JobContext, shard: Shard | None, index: str | None, books: tuple[GenerationUploads, ...], width: int | None
) -> DataSummary:
    """`width` is the number of features, if the model has generations."""
    classes, samples = context.dataset("train").classes, context.samples(shard, index)
    training, held_out = samples.training(), samples.held_out()
    summary = DataSummary(
        samples=len(training.rows),
        held_out=len(held_out.rows),
        classes=tuple(classes[label] for label in np.unique(samples.labels)),
        ledger=index,
        books=books,
    )
    if not width:
        return summary
    change = first = next_change(DisclosureLog(), training, classes, lambda keys: np.zeros(len(keys), bool), math.inf)
    unseen_held_out, lost = len(held_out.rows), 0
    if books:
        cache, releases = context.cache(shard, books[0].generation, width), _releases(context, books[0])
        change = next_change(releases, training, classes, cache.has, math.inf)
        lost = len(_lost(cache, releases, training, classes).rows)
        unseen_held_out -= int(cache.has(held_out.keys).sum())
    return summary.changed(
        releasable=first.size,
        backlog=change.size + lost,
        unseen=change.unseen + lost,
        unseen_held_out=unseen_held_out,
        held_back=change.held_back,
    )


def gather(context: JobContext, job: ComputeStatistics, shard: Shard | None, stop: Stop | None) -> WorkResult:
    generation, width, index = job.backbone.model, job.card.features, job.stock.ledger
    others = tuple(uploads for uploads in job.stock.books if uploads.generation != generation)[: KEPT_BOOKS - 1]
    uploads = _opened(context, job.stock.books, generation)
    keep_generations(context.cache_root(shard), {generation, *(other.generation for other in others)})
    features, releases = context.features(job.card, job.backbone, shard), _releases(context, uploads)
    classes, released = context.dataset("train").classes, 0
    if features.cache:
        keys = context.samples(shard, index).keys
        features.cache.prune(np.concatenate([keys, releases.keys[releases.removed == NEVER]]))
        features.cache.make_room(int((~features.is_cached(keys)).sum()))
    while True:
        allowed = 0 if features.stopped else max(0, job.max_samples - features.computed)
        change = next_change(releases, context.samples(shard, index).training(), classes, features.is_cached, allowed)
        if not change.size:
            break
        old = uploads.statistics.digest if uploads.statistics and not change.afresh else None
        moments = Moments.unpack(context.read(old), width) if old else Moments.empty(width)
        if _summed(moments, change, features, stop):
            statistics, released = context.write(moments.pack()), change.size
            uploads = uploads.changed(releases=context.write(change.after.pack()).digest, statistics=statistics)
            break
        # What was computed is cached, so plan again around what could not be read or finished.
        index = forget_unreadable(context, index, features)
    if features.cache and not features.stopped:
        # Passes that are left fill the cache for the next upload, so that even the smallest budgets add up.
        training, releases = context.samples(shard, index).training(), _releases(context, uploads)
        following = next_change(releases, training, classes, features.is_cached, math.inf).after
        missing = _lost(features.cache, following, training, classes)
        affordable = missing.where(np.arange(len(missing.rows)) < job.max_samples - features.computed)
        for at, _ in features.slabs(affordable, stop):
            if not features.is_cached(affordable.keys[at]).all():  # the disk takes no more
                break
        index = forget_unreadable(context, index, features)
    summary = summarise_data(context, shard, index, (uploads, *others), width)
    # With nothing new, the coordinator was asking for statistics that it lacks, unless work was left undone.
    return WorkResult(
        update=uploads.statistics if released or not summary.backlog else None, samples=released, stock=summary
    )


def descend(context: JobContext, job: HeadGradient, shard: Shard | None) -> WorkResult:
    """Use only samples that the statistics already cover, so that the hold-back holds here too."""
    weights, data = context.model(job.head), context.dataset("train")
    uploads = next((uploads for uploads in job.stock.books if uploads.generation == job.generation), None)
    samples, cache = (
        context.samples(shard, job.stock.ledger).training(),
        context.cache(shard, job.generation, job.card.features),
    )
    targets = data.targets(unpack_names(weights[CLASSES]), samples.rows)
    covered = (_releases(context, uploads) if uploads else DisclosureLog()).covers(samples, data.classes)
    usable = np.flatnonzero(covered & cache.has(samples.keys) & (targets >= 0))
    if len(usable) < thresholds.MIN_UPLOAD_SAMPLES:
        raise InputError(
            f"the head needs cached features of {thresholds.MIN_UPLOAD_SAMPLES} samples, and {len(usable)} are here. "
            "Raise compute.cache_mb, or make room on the disk"
        )
    random = np.random.default_rng(job.seed)
    fleet_counts = weights.get(head.COUNTS, np.zeros(len(weights[head.BIAS]), np.int64))
    chosen, importance = head_gradient.draw(targets[usable], fleet_counts, thresholds.HEAD_SAMPLES, random)
    try:
        features = cache.read(samples.keys[usable[chosen]])
    except DamagedSegment:  # draw from what is left. The next scan finds the loss, and has it computed again
        return descend(context, job, shard)
    gradient = head_gradient.gradient(weights, features, targets[usable[chosen]], importance, random)
    zeros = {name: np.zeros_like(values) for name, values in gradient.items()}
    update, residual = make_update(zeros, gradient, {}, job.int8, context.read(job.residual) if job.residual else {})
    update[head.GRADIENT_WEIGHT] = np.asarray(min(float(importance.sum()), len(fleet_counts)))
    return WorkResult(
        update=context.write(update), samples=len(chosen), residual=context.keep(residual) if residual else None
    )


def forget_unreadable(context: JobContext, index: str | None, features: FeatureSource) -> str | None:
    if not len(features.unreadable):
        return index
    _require_data(context.worker_config.task, filled=True)
    entries: SampleIndex = context.ledger(index).without(features.unreadable)
    features.unreadable = features.unreadable[:0]
    return context.keep(entries.pack()).digest


def _require_data(task: TaskSettings, filled: bool) -> None:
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
        raise InputError(f"{NO_DATA}: {fault}")


def _summed(moments: Moments, change: Change, features: FeatureSource, stop: Stop | None) -> bool:
    """Apply the change, and say whether all of it went in."""
    done = 0
    for sign, samples in ((1, change.add), (-1, change.remove)):
        for at, values in features.slabs(samples, stop):
            with one_blas_thread():
                moments.add(Moments.of(values, samples.labels[at], change.after.classes), sign)
            done += len(at)
    return done == len(change.add.rows) + len(change.remove.rows)


def _lost(cache: FeatureCache, releases: DisclosureLog, training: Samples, classes: tuple[str, ...]) -> Samples:
    """Released samples whose features must be computed again, since the head trains on the cache alone."""
    covered = training.where(releases.covers(training, classes))
    return covered.where(cache.fillable(covered.keys))


def _opened(context: JobContext, books: tuple[GenerationUploads, ...], generation: str) -> GenerationUploads:
    """Return the generation's book. It takes over the newest one's history, which is that of every upload so far."""
    own = next((uploads for uploads in books if uploads.generation == generation), None)
    if own and own is books[0]:
        return own
    history = _releases(context, books[0]) if books else DisclosureLog()
    releases = history.followed_by(_releases(context, own) if own else DisclosureLog())
    return GenerationUploads(
        generation=generation, releases=context.write(releases.pack()).digest, statistics=own and own.statistics
    )


def _mended(context: JobContext, uploads: GenerationUploads) -> GenerationUploads:
    """Damaged statistics are summed again, as far from the earlier uploads as any others."""
    if _is_intact(context, uploads.statistics.digest if uploads.statistics else None):
        return uploads
    emptied = _releases(context, uploads).followed_by(DisclosureLog())
    return uploads.changed(releases=context.write(emptied.pack()).digest, statistics=None)


def _releases(context: JobContext, uploads: GenerationUploads) -> DisclosureLog:
    return DisclosureLog.unpack(context.read(uploads.releases))


def _is_intact(context: JobContext, digest: str | None) -> bool:
    try:
        if digest:
            context.read(digest)
    except (FileNotFoundError, PeerError) as error:
        log.warning("A record of this node's samples is damaged, and is made again: %s", error)
        return False
    return True
