"""Brings a node's feature statistics up to date, in at most the planned number of forward passes."""

import math

import numpy as np

from sunfed.config.privacy import PrivacySettings
from sunfed.config.task import Shard
from sunfed.data.disclosure import NEVER, Change, DisclosureLog, next_change
from sunfed.data.sample_index import Samples
from sunfed.learning.features.cache import keep_generations
from sunfed.learning.features.source import FeatureSource
from sunfed.learning.jobs.context import JobContext
from sunfed.learning.jobs.node_data import (
    disclosure_log,
    forget_unreadable,
    independent_samples,
    summarise_data,
    uncached,
)
from sunfed.learning.schedule import Stop
from sunfed.privacy.masking import secret_generator, with_decoys
from sunfed.protocol.jobs import GenerationUploads, WorkJob, WorkResult
from sunfed.runtime.arrays import one_blas_thread
from sunfed.tensors.moments import Moments
from sunfed.tensors.sketch import Sketch

KEPT_GENERATIONS = 2  # the one that serves, and the one that may follow it


def run(context: JobContext, job: WorkJob, shard: Shard | None, stop: Stop | None) -> WorkResult:
    generation, width, index = job.models["backbone"].model, job.card.features, job.stock.ledger
    others = tuple(uploads for uploads in job.stock.books if uploads.generation != generation)[: KEPT_GENERATIONS - 1]
    uploads = _opened(context, job.stock.books, generation)
    keep_generations(context.cache_root(shard), {generation, *(other.generation for other in others)})
    features, releases = context.features(job.card, job.models["backbone"], shard), disclosure_log(context, uploads)
    classes, released = context.dataset("train").classes, 0
    if features.cache:
        keys = context.samples(shard, index).keys
        features.cache.prune(np.concatenate([keys, releases.keys[releases.removed == NEVER]]))
        features.cache.make_room(int((~features.is_cached(keys)).sum()))
    while True:
        allowed = 0 if features.stopped else max(0, job.max_samples - features.computed)
        change = next_change(
            releases, context.samples(shard, index).training(), classes, features.is_cached, allowed, job.privacy
        )
        if not change.size:
            break
        moments = Moments.empty(width) if change.afresh else _exact_sums(context, uploads, width)
        if _summed(moments, change, features, stop):
            uploads, released = uploads.changed(releases=context.write(change.after.pack()).digest), change.size
            uploads = _with_statistics(context, uploads, moments, context.samples(shard, index).training(), job.privacy)
            break
        # What was computed is cached, so plan again around what could not be read or finished.
        index = forget_unreadable(context, index, features)
    if uploads.statistics and not uploads.sums:
        training = context.samples(shard, index).training()
        uploads = _with_statistics(context, uploads, _exact_sums(context, uploads, width), training, job.privacy)
    if features.cache and not features.stopped:
        # Passes that are left fill the cache for the next upload, so that even the smallest budgets add up.
        training, releases = context.samples(shard, index).training(), disclosure_log(context, uploads)
        following = next_change(releases, training, classes, features.is_cached, math.inf, job.privacy).after
        missing = uncached(features.cache, following, training, classes)
        affordable = missing.where(np.arange(len(missing.rows)) < job.max_samples - features.computed)
        for at, _ in features.slabs(affordable, stop):
            if not features.is_cached(affordable.keys[at]).all():  # the disk takes no more
                break
        index = forget_unreadable(context, index, features)
    summary = summarise_data(context, shard, index, (uploads, *others), width, job.privacy)
    # With nothing new, the coordinator was asking for statistics that it lacks, unless work was left undone.
    return WorkResult(
        update=uploads.statistics if released or not summary.backlog else None, samples=released, stock=summary
    )


def _exact_sums(context: JobContext, uploads: GenerationUploads, width: int) -> Moments:
    digest = uploads.sums or (uploads.statistics and uploads.statistics.digest)
    return Moments.unpack(context.read(digest), width) if digest else Moments.empty(width)


def _with_statistics(
    context: JobContext, uploads: GenerationUploads, moments: Moments, training: Samples, least: PrivacySettings
) -> GenerationUploads:
    classes = context.dataset("train").classes
    releases = disclosure_log(context, uploads)
    covered, summed = training.where(releases.covers(training, classes)), releases.removed == NEVER
    groups = dict(zip(classes, independent_samples(covered, len(classes)), strict=True))
    with one_blas_thread():
        masked = with_decoys(moments, least, secret_generator(releases.keys[summed], releases.labels[summed]))
        sketch = Sketch.of(masked, np.array([groups.get(name, 1) for name in moments.classes], np.int64))
    return uploads.changed(
        statistics=context.write(sketch.pack()), sums=context.keep(moments.pack()).digest, samples=int(summed.sum())
    )


def _summed(moments: Moments, change: Change, features: FeatureSource, stop: Stop | None) -> bool:
    """Apply the change, and say whether all of it went in."""
    done = 0
    for sign, samples in ((1, change.add), (-1, change.remove)):
        for at, values in features.slabs(samples, stop):
            with one_blas_thread():
                moments.add(Moments.of(values, samples.labels[at], change.after.classes), sign)
            done += len(at)
    return done == len(change.add.rows) + len(change.remove.rows)


def _opened(context: JobContext, books: tuple[GenerationUploads, ...], generation: str) -> GenerationUploads:
    """Return the generation's record. It takes over the newest one's history, which is that of every upload so far."""
    own = next((uploads for uploads in books if uploads.generation == generation), None)
    if own and own is books[0]:
        return own
    history = disclosure_log(context, books[0]) if books else DisclosureLog()
    releases = history.followed_by(disclosure_log(context, own) if own else DisclosureLog())
    digest = context.write(releases.pack()).digest
    return (
        own.changed(releases=digest)
        if own
        else GenerationUploads(generation=generation, releases=digest, statistics=None)
    )
