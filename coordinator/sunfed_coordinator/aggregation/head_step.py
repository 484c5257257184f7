"""A step of AdamW on the head's hidden layer."""

from functools import partial

import numpy as np

from sunfed.config import thresholds
from sunfed.errors import PeerError
from sunfed.records import seed_for
from sunfed.storage.blobs import Blobs
from sunfed.strategies.base import Strategy
from sunfed.tensors import head
from sunfed.tensors.codec import Tensors
from sunfed_coordinator.aggregation import fedavg, stand_ins
from sunfed_coordinator.aggregation.publishing import publish, read, write
from sunfed_coordinator.state.progress import Aggregate, Aggregated, ClientUpdate, GlobalState

BETAS, EPSILON, WEIGHT_DECAY = (0.9, 0.99), 1e-8, 0.05
AVERAGE_DECAY = 0.95


def run(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    assert progress.head
    weights = read(blobs, progress.head.exact)
    trainable = {name: weights[name] for name in head.TRAINED}
    mean, refused = fedavg.average(
        trainable, job.parts, partial(read, blobs), partial(_weight, len(progress.head.classes)), Strategy()
    )
    if not mean.weight:
        return Aggregated(progress=progress, refused=refused)
    gradient = mean.deltas()
    if job.others:
        heard = {name for part in job.parts if part.node not in refused for name in part.classes}
        drawn, share, weight = stand_ins.head_gradient(job, weights, heard, blobs)
        gradient = {
            name: ((1 - share) * values + weight * drawn[name]) / (1 - share + weight)
            for name, values in gradient.items()
        }
    memory = read(blobs, progress.optimiser) if progress.optimiser else {}
    steps, rate = progress.steps + 1, job.trial.course.head_rate
    for name, values in gradient.items():
        first = memory[f"first/{name}"] = BETAS[0] * memory.get(f"first/{name}", 0) + (1 - BETAS[0]) * values
        second = memory[f"second/{name}"] = BETAS[1] * memory.get(f"second/{name}", 0) + (1 - BETAS[1]) * values**2
        step = first / (1 - BETAS[0] ** steps) / (np.sqrt(second / (1 - BETAS[1] ** steps)) + EPSILON)
        trainable[name] = weights[name] * (1 - rate * WEIGHT_DECAY) - rate * step
    smooth = fedavg.moving_average(fedavg.averaged(memory), trainable, progress.steps, AVERAGE_DECAY)
    memory |= {f"mean/{name}": values for name, values in smooth.items()}
    progress = progress.changed(
        head=publish(blobs, weights | trainable, progress.head, job.card.precision(True in job.trial.recipe.int8)),
        optimiser=write(blobs, memory),
        steps=steps,
        serial=progress.serial + 1,
        due=progress.due or steps % max(1, job.trial.course.head_steps) == 0,
    )
    return Aggregated(progress=progress, refused=refused)


def trainable(linear: Tensors, seed: int) -> Tensors:
    """Add a hidden layer if there is none. It starts with no say, so the head starts as the closed form."""
    if head.HIDDEN_WEIGHT in linear:
        return linear
    classes, width = linear[head.WEIGHT].shape
    # Two values alone compress to almost nothing.
    signs = np.random.default_rng(seed_for("head", seed)).choice([-1, 1], (thresholds.HEAD_WIDTH, width))
    drawn = signs * 2.0 ** round(np.log2(1 / np.sqrt(3 * width)))
    return linear | {
        head.HIDDEN_WEIGHT: drawn.astype(np.float32),
        head.HIDDEN_BIAS: np.zeros(thresholds.HEAD_WIDTH, np.float32),
        head.OUT_WEIGHT: np.zeros((classes, thresholds.HEAD_WIDTH), np.float32),
    }


def is_trained(weights: Tensors) -> bool:
    return head.OUT_WEIGHT in weights and bool(weights[head.OUT_WEIGHT].any())


def _weight(classes: int, _part: ClientUpdate, update: Tensors) -> float:
    """The classes' worth of data behind a gradient, as the node reckons it from the fleet's counts."""
    weight = update.get(head.GRADIENT_WEIGHT, np.zeros(()))
    if weight.shape or not 0 < weight <= classes:
        raise PeerError(f"its gradient claims the weight {weight}")
    return float(weight)
