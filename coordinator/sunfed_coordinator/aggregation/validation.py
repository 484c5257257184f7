"""Sums the nodes' validation counts into balanced accuracies."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sunfed.errors import PeerError
from sunfed.protocol.history import Score
from sunfed.tensors import codec, head
from sunfed.tensors.codec import CLASSES, Tensors
from sunfed.tensors.moments import Moments
from sunfed_coordinator.state.progress import ClientUpdate

VALIDATION, TEST = 0, 1
DRAWS = 1000  # for each class that is judged by its statistics


class Verdict(NamedTuple):
    scores: list[Score]  # for each model; empty if there was nothing to count
    ranges: np.ndarray | None
    refused: dict[str, str]


def judge(parts: Sequence[ClientUpdate], models: int, read: Callable[[str], Tensors], max_samples: int) -> Verdict:
    # For each class: samples and then each model's hits, in validation and in test.
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((1 + models, 2), np.int64))
    ranges, refused = [], {}
    for part in {part.node: part for part in parts}.values():  # a node that reported twice counts once
        try:
            report = read(part.blob or "")
            for name, found in zip(*_checked(report, models, max_samples), strict=True):
                counts[name] += found
        except (PeerError, FileNotFoundError) as error:
            refused[part.node] = str(error)[:500]
        else:
            ranges += [report["ranges"]] if "ranges" in report else []
    scores = []
    for model in range(1, 1 + models):
        recalls = [
            {name: float(found[model, split] / found[0, split]) for name, found in counts.items() if found[0, split]}
            for split in (VALIDATION, TEST)
        ]
        if recalls[VALIDATION]:
            validation, test = (sum(recall.values()) / len(recall) if recall else None for recall in recalls)
            scores.append(Score(validation=validation or 0.0, test=test, by_class=recalls[VALIDATION]))
    return Verdict(scores, _widest(ranges), refused)


def estimated_recalls(heads: Sequence[Tensors], total: Moments, classes: Sequence[str], seed: int) -> np.ndarray:
    """For each head and class: its recall on features drawn about the class's mean, with the pooled covariance."""
    variances, axes = np.linalg.eigh(total.scatter() / total.counts.sum())
    noise = (np.random.default_rng(seed).standard_normal((DRAWS, len(axes))) * np.sqrt(variances.clip(min=0))) @ axes.T
    recalls = np.zeros((len(heads), len(classes)))
    for column, name in enumerate(classes):
        row = total.classes.index(name)
        features = (total.sums[row] / total.counts[row] + noise).astype(np.float32)
        for at, weights in enumerate(heads):
            predicted = np.array(codec.unpack_names(weights[CLASSES]))[head.logits(weights, features).argmax(axis=1)]
            recalls[at, column] = np.mean(predicted == name)
    return recalls


def _checked(report: Tensors, models: int, max_samples: int) -> tuple[list[str], np.ndarray]:
    if CLASSES not in report or "counts" not in report:
        raise PeerError("it holds no validation counts")
    classes, counts = codec.unpack_names(report[CLASSES]), report["counts"]
    if counts.dtype != np.int64 or counts.shape != (len(classes), 1 + models, 2):
        raise PeerError(f"its counts are {counts.dtype} {counts.shape}")
    if counts.size and (counts.min() < 0 or counts.max() > max_samples or (counts[:, 1:] > counts[:, :1]).any()):
        raise PeerError("it counts more hits than samples, or more samples than a node may have")
    return classes, counts


def _widest(ranges: list[np.ndarray]) -> np.ndarray | None:
    usable = [it for it in ranges if it.dtype == np.float32 and it.shape[1:] == (2,) and np.isfinite(it).all()]
    if len({it.shape for it in usable}) != 1:  # boards with different libraries may trace different graphs
        return None
    return np.stack([np.min(usable, axis=0)[:, 0], np.max(usable, axis=0)[:, 1]], axis=1)
