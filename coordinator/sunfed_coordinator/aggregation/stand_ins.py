"""Feature vectors drawn from an absent node's statistics, which train and validate the head in its place."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from sunfed.records import seed_for
from sunfed.storage.blobs import Blobs
from sunfed.tensors import head
from sunfed.tensors import head_gradient as gradients
from sunfed.tensors.codec import CLASSES, Tensors, unpack_names
from sunfed.tensors.sketch import Sketch
from sunfed_coordinator.aggregation.publishing import read_statistics
from sunfed_coordinator.state.progress import Aggregate

MOST_SITES = 16  # in one step; of more, this many are drawn to speak for all
TRAINING_DRAWS, VALIDATION_DRAWS = 256, 512  # for each site
SPREAD = 1.2  # new samples lie further out than those that the statistics were fitted to
# Drawn features are easier to get right than real ones, so a class that only they teach would lose ground.
SOLE_WEIGHT = 2.0


def head_gradient(
    job: Aggregate, weights: Tensors, heard: Collection[str], blobs: Blobs
) -> tuple[Tensors, float, float]:
    """Return the absent sites' mean gradient, their share of the fleet's data, and the weight that it deserves."""
    random, rows = np.random.default_rng(seed_for("stand-ins", job.trial.seed, job.round)), _rows(weights)
    fleet_counts = np.maximum(weights.get(head.COUNTS, np.zeros(len(rows))), 1)
    features, targets, shares, boosts = [], [], [], []
    for sketch, factor in _sketches(job, blobs, random):
        known = np.array([at for at, name in enumerate(sketch.classes) if name in rows], int)
        own = np.array([rows[sketch.classes[at]] for at in known], int)
        drawn = np.resize(random.permutation(len(known)), max(TRAINING_DRAWS, len(known)) if len(known) else 0)
        share = factor * np.minimum(1, sketch.weights()[known] / fleet_counts[own]) / len(rows)
        features.append(sketch.draw(known[drawn], random, SPREAD))
        targets.append(own[drawn])
        shares.append((share / np.maximum(1, np.bincount(drawn, minlength=len(known))))[drawn])
        boosts.append(np.array([1 if sketch.classes[at] in heard else SOLE_WEIGHT for at in known])[drawn])
    share, importance = np.concatenate(shares), np.concatenate(shares) * np.concatenate(boosts)
    if not len(share):
        return {name: np.zeros_like(weights[name]) for name in head.TRAINED}, 0.0, 0.0
    gradient = gradients.gradient(
        weights, np.concatenate(features), np.concatenate(targets), importance.astype(np.float32), random
    )
    return gradient, min(float(share.sum()), 0.95), float(importance.sum())


def validation_counts(job: Aggregate, heads: Sequence[Tensors], blobs: Blobs) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each absent class with what its site might have counted: samples, both heads' hits, squared differences."""
    random = np.random.default_rng(seed_for("stand-ins", job.trial.seed))
    for sketch, factor in _sketches(job, blobs, random):
        labels = np.arange(max(VALIDATION_DRAWS, 8 * len(sketch.classes)) if sketch.classes else 0) % max(
            1, len(sketch.classes)
        )
        features, hits = sketch.draw(labels, random, SPREAD), []
        for weights in heads:
            wanted = np.array([_rows(weights).get(name, -1) for name in sketch.classes], int)
            hits.append(head.logits(weights, features).argmax(axis=1) == wanted[labels])
        samples = factor * job.trial.course.validation_share * sketch.less_noise(sketch.groups)
        for at, name in enumerate(sketch.classes):
            new, old = (row[labels == at] for row in hits)
            yield name, samples[at] * np.array([1, new.mean(), old.mean(), (new != old).mean()])


def _sketches(job: Aggregate, blobs: Blobs, random: np.random.Generator) -> Iterator[tuple[Sketch, float]]:
    """Yield some of the absent sites' statistics, each with the number of sites that it speaks for."""
    chosen = random.permutation(len(job.others))[:MOST_SITES]
    for at in chosen:
        yield read_statistics(blobs, job.others[at].blob, job), len(job.others) / len(chosen)


def _rows(weights: Tensors) -> dict[str, int]:
    return {name: row for row, name in enumerate(unpack_names(weights[CLASSES]))}
