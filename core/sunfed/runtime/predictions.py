"""What a model says about a sample. No NumPy here, since the agent's own process handles these."""

from collections.abc import Iterable
from typing import NamedTuple

from sunfed.errors import InputError


class Prediction(NamedTuple):
    """Either `label` and `score`, or `error`."""

    source: str  # a file's path, or the input's position in a call
    row: int | None = None  # the line, in a table
    label: str | None = None
    score: float | None = None  # the label's softmax share: good for ranking, and not a calibrated probability
    error: str | None = None

    @property
    def place(self) -> str:
        return self.source if self.row is None else f"{self.source}, line {self.row}"


def all_good(predictions: Iterable[Prediction]) -> list[Prediction]:
    """Raises InputError at the first input that could not be read."""
    found = []
    for prediction in predictions:
        if prediction.error:
            raise InputError(f"{prediction.place}: {prediction.error}")
        found.append(prediction)
    return found
