"""What a trainer's jobs share: the task's data, decoded blobs, and the engines, each made when first needed."""

from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sunfed import head, tensors
from sunfed.blobs import Blobs
from sunfed.jobs import Card, Held
from sunfed.learning.cache import FeatureCache
from sunfed.learning.data import Dataset, Split, Task, first_of_each_class
from sunfed.learning.features import Features
from sunfed.learning.ledger import Ledger, Samples
from sunfed.learning.partition import partition
from sunfed.learning.tasks import open_task
from sunfed.records import Blob
from sunfed.task import Shard, Workbench
from sunfed.tensors import CLASSES, Tensors

if TYPE_CHECKING:
    from sunfed.learning.engine import Engine
    from sunfed.learning.extractor import Extractor


class Workshop:
    def __init__(self, workbench: Workbench, blobs: Blobs, lender: "Workshop | None" = None) -> None:
        """Emulated nodes with data of their own borrow a `lender`'s engines, which are too large for one each."""
        self.lender = lender
        self.bench, self.blobs, self.folder = workbench, blobs, Path(workbench.folder)
        self.model = lru_cache(maxsize=3)(self.read)  # the nodes of a round all start from the same ones
        self._datasets: dict[Split, Dataset] = {}
        self._shards: dict[int, list[np.ndarray]] = {}  # by fleet size
        self._samples: dict[Shard | None, tuple[str | None, Samples]] = {}

    @cached_property
    def task(self) -> Task:
        return open_task(self.bench)

    @cached_property
    def engine(self) -> "Engine":
        from sunfed.learning.engine import Engine

        return self.lender.engine if self.lender else Engine(self.bench.compute, self.folder)

    @cached_property
    def extractor(self) -> "Extractor":
        from sunfed.learning.extractor import Extractor

        return self.lender.extractor if self.lender else Extractor(lambda: self.engine, self.bench.compute, self.folder)

    def dataset(self, split: Split) -> Dataset:
        if split not in self._datasets:
            self._datasets[split] = self.task.load(split)
        return self._datasets[split]

    def list_again(self) -> None:
        for known in (self._datasets, self._shards, self._samples):
            known.clear()

    def rows(self, shard: Shard | None) -> np.ndarray:
        if shard is not None and shard.of in self._shards:
            return self._shards[shard.of][shard.index]
        settings, labels = self.bench.task, self.dataset("train").labels
        rows = first_of_each_class(labels, settings.per_class)
        if shard is None:
            return rows
        self._shards[shard.of] = [rows[at] for at in partition(labels[rows], shard.of, settings, self.bench.seed)]
        return self._shards[shard.of][shard.index]

    def ledger(self, digest: str | None) -> Ledger:
        return Ledger(**self.read(digest)) if digest else Ledger()

    def samples(self, shard: Shard | None, ledger: str | None) -> Samples:
        if shard not in self._samples or self._samples[shard][0] != ledger:
            self._samples[shard] = ledger, self.ledger(ledger).samples(self.dataset("train"), self.rows(shard))
        return self._samples[shard][1]

    def cache_root(self, shard: Shard | None, split: Split = "train") -> Path:
        return self.folder / "features" / f"{split}-{shard.index if shard else 0}"

    def cache(self, shard: Shard | None, generation: str, width: int, split: Split = "train") -> FeatureCache:
        return FeatureCache(self.cache_root(shard, split), generation, width, self.bench.compute.cache_mb * 1e6)

    def backbone(self, held: Held) -> Tensors:
        return {
            name: array for name, array in self.model(held.blob).items() if not name.startswith((head.PREFIX, CLASSES))
        }

    def features(self, card: Card, held: Held, shard: Shard | None, split: Split = "train") -> Features:
        """Only a generation's features last long enough to be worth caching."""
        extract = partial(self.extractor.features, card, held.model, partial(self.backbone, held), self.dataset(split))
        return Features(extract, self.cache(shard, held.model, card.features, split) if card.has_generations else None)

    def read(self, digest: str) -> Tensors:
        return tensors.decode(self.blobs.read(digest))

    def write(self, arrays: Tensors) -> Blob:
        return self.blobs.put(tensors.encode(arrays))

    def keep(self, arrays: Tensors) -> Blob:
        """Write what never leaves this machine."""
        return self.blobs.put(tensors.encode(arrays, compress=False))
