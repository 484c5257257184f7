"""The torch side of a trainer: it keeps one network built, and trains or evaluates it."""

from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from sunfed.deltas import Kept
from sunfed.errors import InputError
from sunfed.jobs import Card, Evaluated, Train
from sunfed.learning import own
from sunfed.learning.batches import Feed
from sunfed.learning.checkpoints import Checkpoint
from sunfed.learning.compute import Compute, Mode
from sunfed.learning.data import Dataset, Design
from sunfed.learning.inference import Predictor, predict
from sunfed.learning.models import Network, as_numpy, build
from sunfed.learning.objective import diverged
from sunfed.learning.schedule import Outcome, Stop, labelled, model_classes
from sunfed.learning.scoring import score
from sunfed.learning.stages import freeze
from sunfed.learning.training import Fitting, Teacher, fine_tunes
from sunfed.records import seed_for
from sunfed.task import ComputeSettings
from sunfed.tensors import Tensors

CALIBRATION_BATCHES, CALIBRATION_BATCH = 4, 16


class Engine:
    def __init__(self, settings: ComputeSettings, folder: Path) -> None:
        self.compute = Compute(settings, folder)
        self._built = lru_cache(maxsize=1)(_build)

    def train(
        self,
        job: Train,
        model: Tensors,
        data: Dataset,
        rows: np.ndarray,
        stop: Stop | None = None,
        checkpoint: Path | None = None,
    ) -> Outcome:
        """Return the tensors that trained, the indices that pruning kept, and the number of samples seen.

        A long job saves its progress at `checkpoint`, and the same job on the same samples resumes from there.
        """
        rows, targets = labelled(model, data, rows)
        network, feed = self.load(job.card, model, data)
        teacher = _teacher(job, network, feed, rows) if job.config.distill else None
        if fine_tunes(job):
            freeze(network, job.config.frozen)
        kept: dict[str, Kept] = {}
        if job.config.prune:
            from sunfed.learning.pruning import prune

            network, kept = prune(network, job.config.prune)
            feed.mode.place(network)
        loss = own.opened(_design(job.card))[0].loss if job.card.architecture == own.OWN else None
        fitting = Fitting(job, network, teacher, loss, feed, rows, targets)
        saved = Checkpoint(checkpoint, _identity(job, data.stamps(rows), targets)) if checkpoint else None
        samples = fitting.run(stop, saved)
        if checkpoint:
            checkpoint.unlink(missing_ok=True)
        if not samples:
            raise _unreadable()
        after = {name: as_numpy(tensor) for name, tensor in fitting.trained().items()}
        if not all(np.isfinite(array).all() for array in after.values()):
            raise diverged(job.recipe)
        return after, kept, samples

    def evaluate(self, card: Card, model: Tensors, data: Dataset) -> Evaluated:
        if not (classes := model_classes(model)):
            return Evaluated(accuracy=0, by_class=dict.fromkeys(data.classes, 0))
        rows, best = predict(*self.load(card, model, data))
        return score(data, rows, best == data.targets(classes, rows))

    def load(self, card: Card, model: Tensors, data: Dataset) -> tuple[Network, Feed]:
        mode = self.compute.plain if card.architecture == own.OWN else self.compute.mode(card.sizes[0].macs)
        network = self._built(_design(card), len(model_classes(model)), mode)
        network.load(model)
        network.requires_grad_().zero_grad()  # an earlier job may have frozen weights, or failed and left gradients
        return network, Feed(data, card, mode, network.sample_shape)


def _design(card: Card) -> Design:
    return Design(card.architecture, card.arguments, card.image_px)


def _build(design: Design, classes: int, mode: Mode) -> Network:
    network = build(design, classes)
    mode.place(network)
    return network


def _identity(job: Train, stamps: np.ndarray, targets: np.ndarray) -> bytes:
    # The residual and the stock may change while a node restarts, and neither affects training.
    return job.model_dump_json(exclude={"residual", "stock"}).encode() + stamps.tobytes() + targets.tobytes()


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


def _unreadable() -> InputError:
    return InputError("task.data: none of this node's training samples can be read. Replace those named in the log")
