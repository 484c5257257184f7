"""Accuracy on the coordinator's test data."""

import numpy as np

from sunfed.data.dataset import Dataset
from sunfed.errors import InputError
from sunfed.protocol.jobs import Evaluated


def score(data: Dataset, rows: np.ndarray, right: np.ndarray) -> Evaluated:
    rows, right = rows[data.kept[rows]], right[data.kept[rows]]
    if not len(rows):
        raise InputError("task.data: none of the images in test/ can be read. Replace them, or remove that folder")
    labels = data.labels[rows]
    totals, hits = np.bincount(labels), np.bincount(labels, right)
    by_class = {data.classes[label]: float(hits[label] / totals[label]) for label in np.flatnonzero(totals)}
    return Evaluated(accuracy=float(right.mean()), by_class=by_class)
