"""Validation: counts the hits of the candidate and of the adopted model, on the same held-out samples."""

from functools import partial

import numpy as np

from sunfed.config.privacy import PrivacySettings
from sunfed.config.task import Shard
from sunfed.data.dataset import ranks_in_class
from sunfed.data.sample_index import VALIDATION, Samples
from sunfed.learning.features.source import FeatureSource
from sunfed.learning.jobs import node_data
from sunfed.learning.jobs.context import JobContext
from sunfed.learning.jobs.evaluate import UNSEEN, count_hits
from sunfed.learning.schedule import Stop
from sunfed.privacy.masking import kept_of
from sunfed.protocol.jobs import Held, WorkJob, WorkResult
from sunfed.tensors.codec import CLASSES, Tensors, pack_names


def run(context: JobContext, job: WorkJob, shard: Shard | None, stop: Stop | None) -> WorkResult:
    samples, features = context.samples(shard, job.stock.ledger).held_out(), sources(context, job, shard)
    # Classes take turns, so that a short budget still reaches each of them.
    # The budget is for the candidate's generation: the other's features may have had to give way to it.
    backbone = next(iter(features))
    unknown = np.flatnonzero(~features[backbone].is_cached(samples.keys))
    turns = np.argsort(ranks_in_class(samples.labels[unknown]), kind="stable")
    affordable = job.max_samples if job.card.split_head else job.max_samples // len(features)
    samples = samples.where(np.setdiff1d(np.arange(len(samples.rows)), unknown[turns[affordable:]]))
    hits, index = count(context, job, features, samples, stop)
    seen = (hits != UNSEEN).all(axis=0)
    report = _counts(samples.where(seen), hits[:, seen], context.dataset("train").classes, job.privacy)
    if job.ranges and not any(source.stopped for source in features.values()):
        report["ranges"] = _ranges(context, job, backbone, context.samples(shard, index).training())
    summary = None
    if index != job.stock.ledger or (job.card.split_head and any(source.computed for source in features.values())):
        width = job.card.features if job.card.split_head else None
        summary = node_data.summarise_data(context, shard, index, job.stock.books, width, job.privacy)
    return WorkResult(update=context.write(report), samples=int(seen.sum()), stock=summary)


def models(job: WorkJob) -> list[tuple[Held, ...]]:
    """The candidate's parts, and then the adopted model's."""
    slots = ("backbone", "candidate"), ("adopted-backbone", "adopted")
    return [parts for pair in slots if (parts := tuple(job.models[slot] for slot in pair if slot in job.models))]


def sources(context: JobContext, job: WorkJob, shard: Shard | None) -> dict[Held, FeatureSource]:
    backbones = dict.fromkeys(parts[0] for parts in models(job))
    return {backbone: context.features(job.card, backbone, shard) for backbone in backbones}


def count(
    context: JobContext, job: WorkJob, features: dict[Held, FeatureSource], samples: Samples, stop: Stop | None
) -> tuple[np.ndarray, str | None]:
    """Return each model's hits, and the sample index less what could not be read."""
    judged, data, index = models(job), context.dataset("train"), job.stock.ledger
    hits = np.empty((len(judged), len(samples.rows)), np.int64)
    for backbone, source in features.items():
        own = [at for at, parts in enumerate(judged) if parts[0] == backbone]
        hits[own] = count_hits([context.model(judged[at][-1].blob) for at in own], source, data, samples, stop)
        index = node_data.forget_unreadable(context, index, source)
    return hits, index


def _counts(samples: Samples, hits: np.ndarray, classes: tuple[str, ...], least: PrivacySettings) -> Tensors:
    """For each class and split: its independent samples, then each model's hits. A burst counts once, by its mean."""
    codes = (samples.groups.astype(np.int64) * len(classes) + samples.labels) * 2 + samples.splits - VALIDATION
    cells, cell_of, sizes = np.unique(codes, return_inverse=True, return_counts=True)
    kept = kept_of(samples, cells % (2 * len(classes)), least)
    means = np.array([np.bincount(cell_of, row, len(sizes)) / sizes for row in hits])[:, kept]
    splits = cells[kept] % 2
    labels, rows = np.unique(cells[kept] // 2 % len(classes), return_inverse=True)
    counts = np.zeros((len(labels), 1 + len(hits), 2), np.float32)
    for column, values in enumerate([1, *means]):
        np.add.at(counts[:, column], (rows, splits), values)
    # From these, the coordinator knows how much of a difference between the two models is chance.
    squares = np.bincount(rows, np.square(means[0] - means[-1]) * (splits == 0), len(labels)).astype(np.float32)
    return {CLASSES: pack_names([classes[label] for label in labels]), "counts": counts, "squares": squares}


def _ranges(context: JobContext, job: WorkJob, backbone: Held, samples: Samples) -> np.ndarray:
    weights = partial(context.backbone, backbone)
    return context.extractor.ranges(job.card, backbone.model, weights, context.dataset("train"), samples.rows)
