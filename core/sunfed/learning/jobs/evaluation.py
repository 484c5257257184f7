"""Counts a model's hits: on a node's held-out samples, and on the coordinator's test data."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sunfed.config.task import Shard
from sunfed.data.dataset import Dataset, ranks_in_class
from sunfed.data.sample_index import VALIDATION, Samples
from sunfed.data.tasks import MLP
from sunfed.learning.accuracy import score
from sunfed.learning.features.cache import keep_generations
from sunfed.learning.features.source import FeatureSource
from sunfed.learning.jobs import node_data
from sunfed.learning.jobs.context import JobContext
from sunfed.learning.schedule import Stop
from sunfed.protocol.jobs import Evaluate, Evaluated, Held, Validate, WorkResult
from sunfed.tensors import head
from sunfed.tensors.codec import CLASSES, Tensors, pack_names, unpack_names

UNSEEN = -1


def check(context: JobContext, job: Validate, shard: Shard | None, stop: Stop | None) -> WorkResult:
    data, index = context.dataset("train"), job.stock.ledger
    samples = context.samples(shard, index).held_out()
    backbones = list(dict.fromkeys(parts[0] for parts in job.models))
    sources = [context.features(job.card, backbone, shard) for backbone in backbones]
    # Classes take turns, so that a short budget still reaches each of them.
    # The budget is for the candidate's generation: the other's features may have had to give way to it.
    unknown = np.flatnonzero(~sources[0].is_cached(samples.keys))
    turns = np.argsort(ranks_in_class(samples.labels[unknown]), kind="stable")
    affordable = job.max_samples if job.card.split_head else job.max_samples // len(sources)
    samples = samples.where(np.setdiff1d(np.arange(len(samples.rows)), unknown[turns[affordable:]]))
    hits = np.empty((len(job.models), len(samples.rows)), np.int64)
    for backbone, source in zip(backbones, sources, strict=True):
        own = [at for at, parts in enumerate(job.models) if parts[0] == backbone]
        hits[own] = _hits([context.model(job.models[at][-1].blob) for at in own], source, data, samples, stop)
        index = node_data.forget_unreadable(context, index, source)
    seen = (hits != UNSEEN).all(axis=0)
    labels, positions = np.unique(samples.labels[seen], return_inverse=True)
    counts = np.zeros((len(labels), 1 + len(job.models), 2), np.int64)
    for column, values in enumerate([1, *hits[:, seen]]):
        np.add.at(counts[:, column], (positions, samples.splits[seen] - VALIDATION), values)
    report = {CLASSES: pack_names([data.classes[label] for label in labels]), "counts": counts}
    if job.ranges and not any(source.stopped for source in sources):
        report["ranges"] = _ranges(context, job, backbones[0], context.samples(shard, index).training())
    summary = None
    if index != job.stock.ledger or (job.card.split_head and any(source.computed for source in sources)):
        width = job.card.features if job.card.split_head else None
        summary = node_data.summarise_data(context, shard, index, job.stock.books, width)
    return WorkResult(update=context.write(report), samples=int(seen.sum()), stock=summary)


def evaluate(context: JobContext, job: Evaluate) -> Evaluated:
    data, weights = context.dataset("test"), context.model(job.parts[-1].blob)
    if not (job.card.split_head or job.card.architecture == MLP):  # a model that changes in every round
        return context.engine.evaluate(job.card, weights, data)
    rows = np.arange(len(data.labels))
    keys = data.stamps(rows) if job.card.split_head else rows
    keep_generations(context.cache_root(None, "test"), {job.parts[0].model})
    source = context.features(job.card, job.parts[0], None, "test")
    (hits,) = _hits([weights], source, data, Samples(rows, keys, data.labels, rows, rows), None)
    return score(data, rows[hits != UNSEEN], hits[hits != UNSEEN] == 1)


def _hits(
    heads: Sequence[Tensors], source: FeatureSource, data: Dataset, samples: Samples, stop: Stop | None
) -> np.ndarray:
    """For each head and sample: 1, 0 or UNSEEN."""
    hits = np.full((len(heads), len(samples.rows)), UNSEEN)
    targets = [data.targets(unpack_names(weights[CLASSES]), samples.rows) for weights in heads]
    for at, features in source.slabs(samples, stop):
        for row, weights, wanted in zip(hits, heads, targets, strict=True):
            row[at] = len(weights[head.BIAS]) and head.logits(weights, features).argmax(axis=1) == wanted[at]
    return hits


def _ranges(context: JobContext, job: Validate, backbone: Held, samples: Samples) -> np.ndarray:
    weights = partial(context.backbone, backbone)
    return context.extractor.ranges(job.card, backbone.model, weights, context.dataset("train"), samples.rows)
