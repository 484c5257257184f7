"""The torch side of a trainer: it keeps one network built, and trains or evaluates it."""

from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from sunfed.deltas import Kept
from sunfed.errors import InputError, PeerError
from sunfed.jobs import Card, Evaluated, Train
from sunfed.learning.batches import Feed
from sunfed.learning.compute import Compute, Mode
from sunfed.learning.data import Dataset, Design
from sunfed.learning.inference import Predictor, predict, score
from sunfed.learning.models import Network, build
from sunfed.learning.training import Teacher, diverged, fit
from sunfed.records import seed_for
from sunfed.task import ComputeSettings
from sunfed.tensors import CLASSES, Tensors, unpack_names

CALIBRATION_BATCHES, CALIBRATION_BATCH = 4, 16


class Engine:
    def __init__(self, settings: ComputeSettings, folder: Path) -> None:
        self.compute = Compute(settings, folder)
        self._built = lru_cache(maxsize=1)(_build)

    def train(
        self, job: Train, model: Tensors, data: Dataset, rows: np.ndarray, stop: Callable[[float], bool] | None
    ) -> tuple[Tensors, dict[str, Kept], int]:
        """Return the trained tensors, the indices that pruning kept, and the number of samples seen."""
        targets = data.targets(_classes(model))
        rows = rows[targets[rows] >= 0]  # a class that is new here waits until the coordinator has given it a row
        if not len(rows):
            raise InputError(
                f"task.data: the model has none of this node's classes ({', '.join(data.classes[:10])}). "
                "Restart the agent, so that it reports them"
            )
        network, feed = self.load(job.card, model, data)
        teacher = _teacher(job, network, feed, rows) if job.config.distill else None
        kept: dict[str, Kept] = {}
        if job.config.prune:
            from sunfed.learning.pruning import prune

            network, kept = prune(network, job.config.prune)
            feed.mode.place(network)
        _seed_dropout(seed_for("dropout", job.seed), feed.mode)
        samples = fit(job, network, teacher, feed, rows, targets, stop)
        if not samples:
            raise _unreadable()
        after = network.arrays()
        if not all(np.isfinite(array).all() for array in after.values()):
            raise diverged(job.recipe)
        return after, kept, samples

    def evaluate(self, card: Card, model: Tensors, data: Dataset) -> Evaluated:
        if not (classes := _classes(model)):
            return Evaluated(accuracy=0, by_class=dict.fromkeys(data.classes, 0))
        rows, best = predict(*self.load(card, model, data))
        return score(data, rows, best == data.targets(classes)[rows])

    def load(self, card: Card, model: Tensors, data: Dataset) -> tuple[Network, Feed]:
        mode = self.compute.mode(card.sizes[0].macs)
        network = self._built(Design(card.architecture, card.arguments, card.image_px), len(_classes(model)), mode)
        network.load(model)
        network.zero_grad()  # a job that failed may have left gradients
        return network, Feed(data, card, mode)


def _build(design: Design, classes: int, mode: Mode) -> Network:
    network = build(design, classes)
    mode.place(network)
    return network


def _classes(model: Tensors) -> list[str]:
    try:
        return unpack_names(model[CLASSES])
    except (KeyError, ValueError) as error:
        raise PeerError("the model does not name its classes") from error


def _teacher(job: Train, network: Network, feed: Feed, rows: np.ndarray) -> Teacher:
    if not job.config.int8:
        return Predictor(network, feed.mode)
    from sunfed.learning.quantize import OnnxPredictor, as_array, export, quantize

    shuffled = np.random.default_rng(seed_for("calibration", job.seed)).permutation(rows)
    batches = islice(feed.batches(shuffled, CALIBRATION_BATCH), CALIBRATION_BATCHES)
    calibration = [as_array(inputs) for _, inputs in batches]
    if not calibration:
        raise _unreadable()
    return OnnxPredictor(quantize(export(network), calibration))


def _seed_dropout(seed: int, mode: Mode) -> None:
    # torch.manual_seed visits every kind of device, which takes as long as several steps of a tiny model.
    torch.default_generator.manual_seed(seed)
    if mode.device == "cuda":
        torch.cuda.manual_seed(seed)


def _unreadable() -> InputError:
    return InputError("task.data: none of this node's training images can be read. Replace the files named in the log")
