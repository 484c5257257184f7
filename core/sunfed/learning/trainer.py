"""Runs a worker's jobs. Modules that need torch are imported by the first job that does."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sunfed import tensors
from sunfed.blobs import Blobs
from sunfed.deltas import apply_patch, make_update
from sunfed.errors import InputError, PeerError
from sunfed.jobs import (
    Applied,
    Apply,
    Card,
    Create,
    Created,
    Evaluate,
    Evaluated,
    Survey,
    Surveyed,
    Train,
    Trained,
    WorkerJob,
    WorkerResult,
)
from sunfed.learning.data import Dataset, Split, Task, ranks_in_class
from sunfed.learning.partition import partition
from sunfed.learning.tasks import open_task
from sunfed.records import Blob
from sunfed.task import Shard, Workbench

if TYPE_CHECKING:
    from sunfed.learning.engine import Engine

SPLITS: tuple[Split, ...] = ("train", "test")


class Trainer:
    """One serves any number of nodes: a result depends on the job and the shard, never on earlier jobs."""

    def __init__(self, workbench: Workbench, blobs: Blobs) -> None:
        self.workbench = workbench
        self.blobs = blobs
        self._datasets: dict[Split, Dataset] = {}
        self._shards: dict[int, list[np.ndarray]] = {}  # by fleet size
        self._model = lru_cache(maxsize=1)(self._read)  # the nodes of a round all start from one model

    def run(
        self, job: WorkerJob, shard: Shard | None = None, stop: Callable[[float], bool] | None = None
    ) -> WorkerResult:
        """Do one job on `shard`, or on all the local data.

        Between training steps, `stop` is told the share of them that is done. If it says True, the update so far is
        returned. Raises InputError for a fault in local settings or files, and PeerError for one in what was received.
        """
        match job:
            case Survey():
                return self._survey(shard)
            case Create():
                return self._create(job)
            case Apply():
                return self._apply(job)
            case Train():
                return self._train(job, shard, stop)
            case Evaluate():
                return self._evaluate(job)

    def _survey(self, shard: Shard | None) -> Surveyed:
        if shard is None:  # a node's own folder may have changed since it was listed
            self._datasets.pop("train", None)
            self._shards.clear()
        data = self._dataset("train")
        labels = data.labels[data.usable(self._rows(shard))]
        return Surveyed(samples=len(labels), classes=tuple(data.classes[label] for label in np.unique(labels)))

    def _create(self, job: Create) -> Created:
        from sunfed.learning.creation import create

        present = [split for split in SPLITS if self._task.has(split)]
        classes = sorted({name for split in present for name in self._dataset(split).classes})
        card, model = create(self.workbench.task.name, self._task.design, classes, job.recipe, self.workbench.seed)
        return Created(card=card, weights=self._write(model), has_test_data="test" in present)

    def _apply(self, job: Apply) -> Applied:
        model = self._model(job.base)
        for digest in job.patches:
            patch = self._read(digest)
            try:
                model = apply_patch(model, patch)
            except (KeyError, ValueError, TypeError) as error:
                raise PeerError(f"patch {digest[:12]} does not fit the model that it is for: {error}") from error
        if (found := tensors.fingerprint(model)) != job.model:
            raise PeerError(f"the patched model has the fingerprint {found[:12]}, not {job.model[:12]}")
        return Applied(weights=self._write(model))

    def _train(self, job: Train, shard: Shard | None, stop: Callable[[float], bool] | None) -> Trained:
        self._check(job.card)
        model = self._model(job.weights)
        after, kept, samples = self._engine.train(job, model, self._dataset("train"), self._rows(shard), stop)
        owed = self._read(job.residual) if job.residual else {}
        update, residual = make_update(model, after, kept, job.config.int8, owed)
        return Trained(
            update=self._write(update), residual=self._write(residual) if residual else None, samples=samples
        )

    def _evaluate(self, job: Evaluate) -> Evaluated:
        self._check(job.card)
        return self._engine.evaluate(job.card, self._model(job.weights), self._dataset("test"))

    def _check(self, card: Card) -> None:
        if card.task != self.workbench.task.name:
            raise InputError(
                f"task.name = {self.workbench.task.name!r}, but the fleet's model is for {card.task!r}. "
                "Give the coordinator and its nodes the same task"
            )

    @cached_property
    def _task(self) -> Task:
        return open_task(self.workbench)

    @cached_property
    def _engine(self) -> "Engine":
        from sunfed.learning.engine import Engine

        return Engine(self.workbench.compute, Path(self.workbench.folder))

    def _dataset(self, split: Split) -> Dataset:
        if split not in self._datasets:
            self._datasets[split] = self._task.load(split)
        return self._datasets[split]

    def _rows(self, shard: Shard | None) -> np.ndarray:
        if shard is not None and shard.of in self._shards:
            return self._shards[shard.of][shard.index]
        settings, labels = self.workbench.task, self._dataset("train").labels
        rows = np.flatnonzero(ranks_in_class(labels) < (settings.per_class or len(labels)))
        if shard is None:
            return rows
        self._shards[shard.of] = [rows[at] for at in partition(labels[rows], shard.of, settings, self.workbench.seed)]
        return self._shards[shard.of][shard.index]

    def _read(self, digest: str) -> tensors.Tensors:
        return tensors.decode(self.blobs.read(digest))

    def _write(self, arrays: tensors.Tensors) -> Blob:
        return self.blobs.put(tensors.encode(arrays))
