"""Labelled samples, and what a task must provide. No torch here, so that counting data stays cheap."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Split = Literal["train", "test"]
# A matrix of float32 features, or uint8 images (height, width, 3) whose sizes may differ.
Inputs = np.ndarray | list[np.ndarray]


class Dataset(ABC):
    """A *row* is a sample's position; its label is a position in `classes`."""

    def __init__(self, classes: Sequence[str], labels: np.ndarray) -> None:
        self.classes = tuple(classes)
        self.labels = labels

    @abstractmethod
    def read(self, rows: np.ndarray, image_px: int | None) -> tuple[np.ndarray, Inputs]:
        """Return the rows that could be read, and their inputs."""

    def usable(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows that pass a check much cheaper than reading them."""
        return rows

    def targets(self, model_classes: Sequence[str]) -> np.ndarray:
        """Return each sample's row in a model's head, matched by name, or -1 where the model lacks its class."""
        position = {name: index for index, name in enumerate(model_classes)}
        return np.array([position.get(name, -1) for name in self.classes], np.int64)[self.labels]


class Arrays(Dataset):
    def __init__(self, classes: Sequence[str], labels: np.ndarray, inputs: np.ndarray) -> None:
        super().__init__(classes, labels)
        self.inputs = inputs

    def read(self, rows: np.ndarray, image_px: int | None) -> tuple[np.ndarray, Inputs]:
        return rows, self.inputs[rows]


class Design(NamedTuple):
    """The model that a task starts from."""

    architecture: str
    arguments: str = "{}"
    image_px: int | None = None


class Task(ABC):
    design: Design

    @abstractmethod
    def load(self, split: Split) -> Dataset:
        """Raises InputError if the split is absent."""

    def has(self, split: Split) -> bool:
        return True


def ranks_in_class(labels: np.ndarray) -> np.ndarray:
    """Return how many earlier samples share each sample's label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks
