"""Counts a model's hits: on a node's held-out samples, and on the coordinator's test data."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sunfed import head
from sunfed.errors import InputError
from sunfed.jobs import Check, Evaluate, Evaluated, Held, Worked
from sunfed.learning import stocktaking
from sunfed.learning.cache import keep_generations
from sunfed.learning.data import Dataset, ranks_in_class
from sunfed.learning.features import Features
from sunfed.learning.ledger import VALIDATION, Samples
from sunfed.learning.schedule import Stop
from sunfed.learning.tasks import MLP
from sunfed.learning.workshop import Workshop
from sunfed.task import Shard
from sunfed.tensors import CLASSES, Tensors, pack_names, unpack_names

UNSEEN = -1


def check(shop: Workshop, job: Check, shard: Shard | None, stop: Stop | None) -> Worked:
    data, ledger = shop.dataset("train"), job.stock.ledger
    samples = shop.samples(shard, ledger).held_out()
    backbones = list(dict.fromkeys(parts[0] for parts in job.models))
    sources = [shop.features(job.card, backbone, shard) for backbone in backbones]
    # Classes take turns, so that a short budget still reaches each of them.
    # The budget is for the candidate's generation: the other's features may have had to give way to it.
    unknown = np.flatnonzero(~sources[0].is_cached(samples.keys))
    turns = np.argsort(ranks_in_class(samples.labels[unknown]), kind="stable")
    affordable = job.max_samples if job.card.has_generations else job.max_samples // len(sources)
    samples = samples.where(np.setdiff1d(np.arange(len(samples.rows)), unknown[turns[affordable:]]))
    hits = np.empty((len(job.models), len(samples.rows)), np.int64)
    for backbone, source in zip(backbones, sources, strict=True):
        own = [at for at, parts in enumerate(job.models) if parts[0] == backbone]
        hits[own] = _hits([shop.model(job.models[at][-1].blob) for at in own], source, data, samples, stop)
        ledger = stocktaking.forget_unreadable(shop, ledger, source)
    seen = (hits != UNSEEN).all(axis=0)
    labels, positions = np.unique(samples.labels[seen], return_inverse=True)
    counts = np.zeros((len(labels), 1 + len(job.models), 2), np.int64)
    for column, values in enumerate([1, *hits[:, seen]]):
        np.add.at(counts[:, column], (positions, samples.splits[seen] - VALIDATION), values)
    report = {CLASSES: pack_names([data.classes[label] for label in labels]), "counts": counts}
    if job.ranges and not any(source.stopped for source in sources):
        report["ranges"] = _ranges(shop, job, backbones[0], shop.samples(shard, ledger).training())
    stock = None
    if ledger != job.stock.ledger or (job.card.has_generations and any(source.computed for source in sources)):
        width = job.card.features if job.card.has_generations else None
        stock = stocktaking.restock(shop, shard, ledger, job.stock.books, width)
    return Worked(update=shop.write(report), samples=int(seen.sum()), stock=stock)


def evaluate(shop: Workshop, job: Evaluate) -> Evaluated:
    data, weights = shop.dataset("test"), shop.model(job.parts[-1].blob)
    if not (job.card.has_generations or job.card.architecture == MLP):  # a model that changes in every round
        return shop.engine.evaluate(job.card, weights, data)
    rows = np.arange(len(data.labels))
    keys = data.stamps(rows) if job.card.has_generations else rows
    keep_generations(shop.cache_root(None, "test"), {job.parts[0].model})
    source = shop.features(job.card, job.parts[0], None, "test")
    (hits,) = _hits([weights], source, data, Samples(rows, keys, data.labels, rows), None)
    return score(data, rows[hits != UNSEEN], hits[hits != UNSEEN] == 1)


def score(data: Dataset, rows: np.ndarray, right: np.ndarray) -> Evaluated:
    if not len(rows):
        raise InputError("task.data: none of the images in test/ can be read. Replace them, or remove that folder")
    labels = data.labels[rows]
    totals, hits = np.bincount(labels), np.bincount(labels, right)
    by_class = {data.classes[label]: float(hits[label] / totals[label]) for label in np.flatnonzero(totals)}
    return Evaluated(accuracy=float(right.mean()), by_class=by_class)


def _hits(heads: Sequence[Tensors], source: Features, data: Dataset, samples: Samples, stop: Stop | None) -> np.ndarray:
    """For each head and sample: 1, 0 or UNSEEN."""
    hits = np.full((len(heads), len(samples.rows)), UNSEEN)
    targets = [data.targets(unpack_names(weights[CLASSES]), samples.rows) for weights in heads]
    for at, features in source.slabs(samples, stop):
        for row, weights, wanted in zip(hits, heads, targets, strict=True):
            row[at] = len(weights[head.BIAS]) and head.logits(weights, features).argmax(axis=1) == wanted[at]
    return hits


def _ranges(shop: Workshop, job: Check, backbone: Held, samples: Samples) -> np.ndarray:
    weights = partial(shop.backbone, backbone)
    return shop.extractor.ranges(job.card, backbone.model, weights, shop.dataset("train"), samples.rows)
