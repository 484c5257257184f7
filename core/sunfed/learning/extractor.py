"""The forward-only tier: a frozen backbone's features, and the ranges of its activations."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sunfed.jobs import Card
from sunfed.learning.data import Dataset
from sunfed.task import ComputeSettings
from sunfed.tensors import CLASSES, HEAD_BIAS, HEAD_WEIGHT, Tensors, pack_names

if TYPE_CHECKING:
    from sunfed.learning.engine import Engine


class Extractor:
    def __init__(self, engine: Callable[[], "Engine"], settings: ComputeSettings, folder: Path) -> None:
        self.engine, self.settings, self.folder = engine, settings, folder

    def features(
        self, card: Card, generation: str, backbone: Callable[[], Tensors], data: Dataset, rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the rows of each batch that could be read, and their features."""
        if not len(rows):
            return
        if card.architecture == "mlp":
            read, inputs = data.read(rows, None)
            yield read, _activations(backbone(), np.asarray(inputs))[-1]
            return
        import torch

        head = {HEAD_WEIGHT: np.zeros((1, card.features), np.float32), HEAD_BIAS: np.zeros(1, np.float32)}
        network, feed = self.engine().load(card, backbone() | head | {CLASSES: pack_names(["any"])}, data)
        for read, batch in feed.batches(rows, 16):
            with torch.no_grad(), feed.mode.autocast():
                features = network.backbone.eval()(batch).float().cpu().numpy()
            yield read, features

    def ranges(
        self, card: Card, generation: str, backbone: Callable[[], Tensors], data: Dataset, rows: np.ndarray
    ) -> np.ndarray:
        """Return the least and greatest value of each activation, as rows of two."""
        found = [(part.min(), part.max()) for _, part in self.features(card, generation, backbone, data, rows[:64])]
        return np.array([[np.floor(np.min(found, initial=0)), np.ceil(np.max(found, initial=0))]], np.float32)


def _activations(backbone: Tensors, inputs: np.ndarray) -> list[np.ndarray]:
    found = [inputs]
    for at in range(0, len(backbone), 2):
        found.append((found[-1] @ backbone[f"backbone.{at}.weight"].T + backbone[f"backbone.{at}.bias"]).clip(min=0))
    return found
