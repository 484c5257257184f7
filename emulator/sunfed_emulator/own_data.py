"""Emulated nodes that each have a data folder of their own, as in the field."""

from collections.abc import Sequence

from sunfed.errors import InputError
from sunfed.learning.trainer import Trainer
from sunfed.learning.workshop import Workshop


def node_trainers(shop: Workshop, folders: Sequence[str]) -> list[Trainer]:
    """`shop` is the coordinator's. Each folder is listed now, so that a fault in it is named before any work."""
    trainers = []
    for index, data in enumerate(folders):
        (folder := shop.folder / f"node-{index}").mkdir(parents=True, exist_ok=True)
        bench = shop.bench.changed(task=shop.bench.task.changed(data=data), folder=str(folder))
        trainers.append(Trainer(bench, shop.blobs, shop))
        try:
            trainers[-1].shop.dataset("train")
        except InputError as error:
            raise InputError(f"fleet.data lists {data}, which cannot be a node's task.data: {error}") from error
    return trainers
