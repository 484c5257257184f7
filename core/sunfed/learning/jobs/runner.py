"""Runs a worker's jobs. Modules that need torch are imported by the first job that does."""

from collections.abc import Iterator, Sequence

import numpy as np

from sunfed.config.task import Shard, WorkerConfig
from sunfed.config.thresholds import MIN_CLASS_SAMPLES
from sunfed.data.dataset import Split
from sunfed.data.tasks import MLP
from sunfed.errors import InputError, PeerError
from sunfed.learning.jobs import evaluation, node_data
from sunfed.learning.jobs.context import JobContext
from sunfed.learning.numpy_backend import mlp
from sunfed.learning.schedule import Outcome, Stop
from sunfed.protocol.jobs import (
    Applied,
    Apply,
    ComputeStatistics,
    Create,
    Created,
    Evaluate,
    HeadGradient,
    ModelCard,
    ScanData,
    Train,
    Validate,
    WorkerJob,
    WorkerResult,
    WorkResult,
)
from sunfed.storage.blobs import Blobs
from sunfed.tensors import codec
from sunfed.tensors.deltas import apply_patch, make_update

SPLITS: tuple[Split, ...] = ("train", "test")


class JobRunner:
    """One serves any number of nodes: a result depends on the job and the shard, never on earlier jobs."""

    def __init__(
        self, worker_config: WorkerConfig, blobs: Blobs, shared: JobContext | None = None, compress: bool = True
    ) -> None:
        """Updates need not be compressed where their size is only nominal."""
        self._compress = compress
        self.context = JobContext(worker_config, blobs, shared)
        self._applied: tuple[str, bytes] | None = None

    def run(self, job: WorkerJob, shard: Shard | None = None, stop: Stop | None = None) -> WorkerResult:
        """Do one job on `shard`, or on all the local data.

        Between steps, `stop` is told the share of them that is done. If it says True, the work so far is returned.
        Raises InputError for a fault in local settings or files, and PeerError for one in what was received.
        """
        context = self.context
        if not isinstance(job, ScanData | Create | Apply):
            self._check(job.card)
        match job:
            case ScanData():
                if shard is None and not context.shared:  # in the field, the folder may have changed
                    context.list_again()
                return node_data.survey(context, job, shard)
            case Create():
                return self._create(job)
            case Apply():
                return self._apply(job)
            case Train():
                return next(self.train([(job, shard, stop)]))
            case ComputeStatistics():
                return node_data.gather(context, job, shard, stop)
            case HeadGradient():
                return node_data.descend(context, job, shard)
            case Validate():
                return evaluation.check(context, job, shard, stop)
            case Evaluate():
                return evaluation.evaluate(context, job)

    def train(self, orders: Sequence[tuple[Train, Shard | None, Stop | None]]) -> Iterator[WorkResult]:
        """Small models train side by side, with the results that they would have had one by one."""
        if all(job.card.architecture == MLP for job, _, _ in orders):
            items = [self._item(*order) for order in orders]
            yield from map(self._worked, items, mlp.train_many(items))
            return
        for order in orders:
            item = self._item(*order)
            yield self._worked(item, self.context.engine.train(*item))

    def _create(self, job: Create) -> Created:
        context = self.context
        if context.task.design.architecture == MLP:
            from sunfed.learning.numpy_backend.mlp import create
        else:
            from sunfed.learning.torch_backend.creation import create
        present = [split for split in SPLITS if context.task.has(split)]
        classes = sorted({name for split in present for name in context.dataset(split).classes})
        card, model = create(
            context.worker_config.task.name, context.task.design, classes, job.recipe, context.worker_config.seed
        )
        return Created(card=card, weights=context.write(model), has_test_data="test" in present)

    def _apply(self, job: Apply) -> Applied:
        if self._applied and self._applied[0] == job.model:  # as for all but the first of an emulated round's nodes
            return Applied(weights=self.context.blobs.put(self._applied[1]))
        model = self.context.model(job.base)
        for digest in job.patches:
            patch = self.context.read(digest)
            try:
                model = apply_patch(model, patch)
            except (KeyError, ValueError, TypeError) as error:
                raise PeerError(f"patch {digest[:12]} does not fit the model that it is for: {error}") from error
        if (found := codec.fingerprint(model)) != job.model:
            raise PeerError(f"the patched model has the fingerprint {found[:12]}, not {job.model[:12]}")
        self._applied = job.model, codec.encode(model, compress=False)
        return Applied(weights=self.context.blobs.put(self._applied[1]))

    def _item(self, job: Train, shard: Shard | None, stop: Stop | None) -> mlp.Item:
        context = self.context
        self._check(job.card)
        model = context.model(job.weights) | (context.model(job.head) if job.head else {})
        rows = context.samples(shard, job.stock.ledger).training().rows if job.stock.ledger else context.rows(shard)
        if job.max_samples:
            rows = np.sort(np.random.default_rng(job.seed).permutation(rows)[: job.max_samples])
        checkpoint = context.folder / f"checkpoint-{shard.index if shard else 0}"
        return mlp.Item(job, model, context.dataset("train"), rows, stop, checkpoint)

    def _worked(self, item: mlp.Item, outcome: Outcome) -> WorkResult:
        context, job, (after, kept, samples) = self.context, item.job, outcome
        if samples < MIN_CLASS_SAMPLES:  # files went after the offer, or it was stopped at once
            return WorkResult(update=None, samples=samples)
        owed = context.read(job.residual) if job.residual else {}
        update, residual = make_update(item.model, after, kept, job.config.int8, owed)
        return WorkResult(
            update=context.write(update) if self._compress else context.keep(update),
            samples=min(samples, job.stock.samples or samples),  # its folder may have grown since the offer
            residual=context.keep(residual) if residual else None,
        )

    def _check(self, card: ModelCard) -> None:
        if card.task != (task := self.context.worker_config.task.name):
            raise InputError(
                f"task.name = {task!r}, but the fleet's model is for {card.task!r}. "
                "Give the coordinator and its nodes the same task"
            )
