"""Runs a worker's jobs. Modules that need torch are imported by the first job that does."""

from collections.abc import Iterator, Sequence

import numpy as np

from sunfed import tensors
from sunfed.blobs import Blobs
from sunfed.deltas import apply_patch, make_update
from sunfed.errors import InputError, PeerError
from sunfed.jobs import (
    Applied,
    Apply,
    Card,
    Check,
    Create,
    Created,
    Descend,
    Evaluate,
    Gather,
    Survey,
    Train,
    Worked,
    WorkerJob,
    WorkerResult,
)
from sunfed.learning import scoring, small, stocktaking
from sunfed.learning.data import Split
from sunfed.learning.schedule import Outcome, Stop
from sunfed.learning.tasks import MLP
from sunfed.learning.workshop import Workshop
from sunfed.staging import MIN_CLASS_SAMPLES
from sunfed.task import Shard, Workbench

SPLITS: tuple[Split, ...] = ("train", "test")


class Trainer:
    """One serves any number of nodes: a result depends on the job and the shard, never on earlier jobs."""

    def __init__(
        self, workbench: Workbench, blobs: Blobs, lender: Workshop | None = None, compress: bool = True
    ) -> None:
        """Updates need not be compressed where their size is only nominal."""
        self._compress = compress
        self.shop = Workshop(workbench, blobs, lender)
        self._applied: tuple[str, bytes] | None = None

    def run(self, job: WorkerJob, shard: Shard | None = None, stop: Stop | None = None) -> WorkerResult:
        """Do one job on `shard`, or on all the local data.

        Between steps, `stop` is told the share of them that is done. If it says True, the work so far is returned.
        Raises InputError for a fault in local settings or files, and PeerError for one in what was received.
        """
        shop = self.shop
        if not isinstance(job, Survey | Create | Apply):
            self._check(job.card)
        match job:
            case Survey():
                if shard is None and not shop.lender:  # in the field, the folder may have changed
                    shop.list_again()
                return stocktaking.survey(shop, job, shard)
            case Create():
                return self._create(job)
            case Apply():
                return self._apply(job)
            case Train():
                return next(self.train([(job, shard, stop)]))
            case Gather():
                return stocktaking.gather(shop, job, shard, stop)
            case Descend():
                return stocktaking.descend(shop, job, shard)
            case Check():
                return scoring.check(shop, job, shard, stop)
            case Evaluate():
                return scoring.evaluate(shop, job)

    def train(self, orders: Sequence[tuple[Train, Shard | None, Stop | None]]) -> Iterator[Worked]:
        """Small models train side by side, with the results that they would have had one by one."""
        if all(job.card.architecture == MLP for job, _, _ in orders):
            items = [self._item(*order) for order in orders]
            yield from map(self._worked, items, small.train_many(items))
            return
        for order in orders:
            item = self._item(*order)
            yield self._worked(item, self.shop.engine.train(*item))

    def _create(self, job: Create) -> Created:
        shop = self.shop
        if shop.task.design.architecture == MLP:
            from sunfed.learning.small import create
        else:
            from sunfed.learning.creation import create
        present = [split for split in SPLITS if shop.task.has(split)]
        classes = sorted({name for split in present for name in shop.dataset(split).classes})
        card, model = create(shop.bench.task.name, shop.task.design, classes, job.recipe, shop.bench.seed)
        return Created(card=card, weights=shop.write(model), has_test_data="test" in present)

    def _apply(self, job: Apply) -> Applied:
        if self._applied and self._applied[0] == job.model:  # as for all but the first of an emulated round's nodes
            return Applied(weights=self.shop.blobs.put(self._applied[1]))
        model = self.shop.model(job.base)
        for digest in job.patches:
            patch = self.shop.read(digest)
            try:
                model = apply_patch(model, patch)
            except (KeyError, ValueError, TypeError) as error:
                raise PeerError(f"patch {digest[:12]} does not fit the model that it is for: {error}") from error
        if (found := tensors.fingerprint(model)) != job.model:
            raise PeerError(f"the patched model has the fingerprint {found[:12]}, not {job.model[:12]}")
        self._applied = job.model, tensors.encode(model, compress=False)
        return Applied(weights=self.shop.blobs.put(self._applied[1]))

    def _item(self, job: Train, shard: Shard | None, stop: Stop | None) -> small.Item:
        shop = self.shop
        self._check(job.card)
        model = shop.model(job.weights) | (shop.model(job.head) if job.head else {})
        rows = shop.samples(shard, job.stock.ledger).training().rows if job.stock.ledger else shop.rows(shard)
        if job.max_samples:
            rows = np.sort(np.random.default_rng(job.seed).permutation(rows)[: job.max_samples])
        checkpoint = shop.folder / f"checkpoint-{shard.index if shard else 0}"
        return small.Item(job, model, shop.dataset("train"), rows, stop, checkpoint)

    def _worked(self, item: small.Item, outcome: Outcome) -> Worked:
        shop, job, (after, kept, samples) = self.shop, item.job, outcome
        if samples < MIN_CLASS_SAMPLES:  # files went after the offer, or it was stopped at once
            return Worked(update=None, samples=samples)
        owed = shop.read(job.residual) if job.residual else {}
        update, residual = make_update(item.model, after, kept, job.config.int8, owed)
        return Worked(
            update=shop.write(update) if self._compress else shop.keep(update),
            samples=min(samples, job.stock.samples or samples),  # its folder may have grown since the offer
            residual=shop.keep(residual) if residual else None,
        )

    def _check(self, card: Card) -> None:
        if card.task != (task := self.shop.bench.task.name):
            raise InputError(
                f"task.name = {task!r}, but the fleet's model is for {card.task!r}. "
                "Give the coordinator and its nodes the same task"
            )
