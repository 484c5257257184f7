"""Local training, from a job to the update that leaves the node."""

from collections.abc import Iterator, Sequence

import numpy as np

from sunfed.config.task import Shard
from sunfed.config.thresholds import MIN_CLASS_SAMPLES
from sunfed.data.tasks import MLP
from sunfed.learning.jobs.context import JobContext
from sunfed.learning.numpy_backend import mlp
from sunfed.learning.schedule import Outcome, Stop
from sunfed.protocol.jobs import Train, WorkJob, WorkResult
from sunfed.strategies.table import strategy_for

Request = tuple[WorkJob, Shard | None, Stop | None]


def run(context: JobContext, job: WorkJob, shard: Shard | None, stop: Stop | None) -> WorkResult:
    return next(run_many(context, [(job, shard, stop)]))


def run_many(context: JobContext, requests: Sequence[Request]) -> Iterator[WorkResult]:
    """Small models train side by side, with the results that they would have had one by one."""
    if all(_suits_numpy(job) for job, _, _ in requests):
        items = [_prepare(context, *request) for request in requests]
        outcomes = zip(items, mlp.train_many(items), strict=True)
        yield from (_result(context, item, outcome) for item, outcome in outcomes)
        return
    for request in requests:
        item = _prepare(context, *request)
        yield _result(context, item, context.engine.train(*item))


def _suits_numpy(job: WorkJob) -> bool:
    return job.card.architecture == MLP and not strategy_for(job.card, job.recipe).corrects_gradients


def _prepare(context: JobContext, job: WorkJob, shard: Shard | None, stop: Stop | None) -> mlp.Item:
    assert job.config
    context.require_task(job.card)
    head = job.models["head"].blob if job.card.split_head else None
    train = Train(
        card=job.card,
        weights=job.models["trained"].blob,
        head=head,
        config=job.config,
        recipe=job.recipe,
        seed=job.seed,
        residual=job.residual,
        stock=job.stock,
        max_samples=job.max_samples if head else None,
    )
    model = context.model(train.weights) | (context.model(head) if head else {})
    rows = context.samples(shard, job.stock.ledger).training().rows if job.stock.ledger else context.rows(shard)
    if train.max_samples:
        rows = np.sort(np.random.default_rng(job.seed).permutation(rows)[: train.max_samples])
    checkpoint = context.folder / f"checkpoint-{shard.index if shard else 0}"
    return mlp.Item(train, model, context.dataset("train"), rows, stop, checkpoint)


def _result(context: JobContext, item: mlp.Item, outcome: Outcome) -> WorkResult:
    job, (after, kept, samples) = item.job, outcome
    if samples < MIN_CLASS_SAMPLES:  # files went after the offer, or it was stopped at once
        return WorkResult(update=None, samples=samples)
    state = context.read(job.residual) if job.residual else {}
    update, state = strategy_for(job.card, job.recipe).compress(item.model, after, kept, job.config.int8, state)
    return WorkResult(
        update=context.write(update) if context.compresses_updates else context.keep(update),
        samples=min(samples, job.stock.samples or samples),  # its folder may have grown since the offer
        residual=context.keep(state) if state else None,
    )
