"""The steps of a model with generations: summing statistics, and training the head's hidden layer with AdamW."""

import numpy as np

from sunfed.config import thresholds
from sunfed.errors import PeerError
from sunfed.records import seed_for
from sunfed.storage.blobs import Blobs
from sunfed.tensors import codec, head
from sunfed.tensors.codec import CLASSES, Tensors
from sunfed.tensors.moments import Moments
from sunfed_coordinator.aggregation import fedavg, lda
from sunfed_coordinator.aggregation.publishing import publish, read, write
from sunfed_coordinator.rounds.course import NEW_DATA
from sunfed_coordinator.state.progress import Aggregate, Aggregated, ClientUpdate, GlobalState

BETAS, EPSILON, WEIGHT_DECAY = (0.9, 0.99), 1e-8, 0.05
AVERAGE_DECAY = 0.95


def sum_statistics(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    """Replace each node's share of the sum, and solve the head again."""
    width = job.card.features
    total = Moments.unpack(read(blobs, progress.total), width) if progress.total else Moments.empty(width)
    refused, counted = {}, {}
    for part in job.parts:
        try:
            if part.blob:
                new = Moments.unpack(read(blobs, part.blob), width)
                lda.verify(new, part.samples, total)
                total.add(new)
                counted[part.node] = new.classes
        except (PeerError, FileNotFoundError) as error:
            refused[part.node] = str(error)[:500]
        else:
            if part.replaces:
                total.add(Moments.unpack(read(blobs, part.replaces), width), -1)
    if len(refused) < len(job.parts):
        progress = _solved(job, progress.changed(total=write(blobs, total.pack(np.float64))), total, blobs)
    return Aggregated(progress=progress, refused=refused, counted=counted)


def withdraw(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    """Take revoked nodes out. The trained layer has seen their data, so it starts again."""
    if not any(part.ever_counted for part in job.parts):
        return Aggregated(progress=progress)
    progress = progress.begin("head", head=None, candidate=None, due=False, forced=True, trained=progress.backbone)
    progress = sum_statistics(job, progress.changed(withdrawn_round=job.round), blobs).progress
    if not (progress.total and progress.head) and _is_adopted_generation(progress):
        progress = progress.changed(adopted=None)
    nodes = ", ".join(part.node for part in job.parts)
    return Aggregated(progress=progress, note=f"the statistics of {nodes} were removed")


def realigned(job: Aggregate, progress: GlobalState, blobs: Blobs) -> GlobalState:
    """Solve an earlier head again if it lacks classes counted since, or rests on statistics removed since."""
    if progress.adopted and progress.adopted.round <= progress.withdrawn_round:
        progress = progress.changed(head=None, forced=True)
    if not progress.total:
        return progress
    total = Moments.unpack(read(blobs, progress.total), job.card.features)
    fits = progress.head and set(total.classes) == set(progress.head.classes)
    return progress if fits else _solved(job, progress, total, blobs)


def descend(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    assert progress.head
    weights = read(blobs, progress.head.exact)
    trainable = {name: weights[name] for name in head.TRAINED}
    gradient, refused = fedavg.average(trainable, job.parts, lambda digest: read(blobs, digest), _weight)
    if not gradient:
        return Aggregated(progress=progress, refused=refused)
    memory, steps, rate = (
        read(blobs, progress.optimiser) if progress.optimiser else {},
        progress.steps + 1,
        job.trial.course.head_rate,
    )
    for name, values in gradient.items():
        first = memory[f"first/{name}"] = BETAS[0] * memory.get(f"first/{name}", 0) + (1 - BETAS[0]) * values
        second = memory[f"second/{name}"] = BETAS[1] * memory.get(f"second/{name}", 0) + (1 - BETAS[1]) * values**2
        step = first / (1 - BETAS[0] ** steps) / (np.sqrt(second / (1 - BETAS[1] ** steps)) + EPSILON)
        trainable[name] = weights[name] * (1 - rate * WEIGHT_DECAY) - rate * step
    mean = fedavg.moving_average(averaged(memory), trainable, progress.steps, AVERAGE_DECAY)
    memory |= {f"mean/{name}": values for name, values in mean.items()}
    progress = progress.changed(
        head=publish(blobs, weights | trainable, progress.head, True in job.trial.recipe.int8),
        optimiser=write(blobs, memory),
        steps=steps,
        serial=progress.serial + 1,
        due=progress.due or steps % max(1, job.trial.course.head_steps) == 0,
    )
    return Aggregated(progress=progress, refused=refused)


def averaged(memory: Tensors) -> Tensors:
    return {name.removeprefix("mean/"): values for name, values in memory.items() if name.startswith("mean/")}


def trainable(linear: Tensors, seed: int) -> Tensors:
    """Add a hidden layer if there is none. It starts with no say, so the head starts as the closed form."""
    if head.HIDDEN_WEIGHT in linear:
        return linear
    classes, width = linear[head.WEIGHT].shape
    drawn = np.random.default_rng(seed_for("head", seed)).uniform(-1, 1, (thresholds.HEAD_WIDTH, width)) / np.sqrt(
        width
    )
    return linear | {
        head.HIDDEN_WEIGHT: drawn.astype(np.float16).astype(np.float32),  # zero low bytes compress to nothing
        head.HIDDEN_BIAS: np.zeros(thresholds.HEAD_WIDTH, np.float32),
        head.OUT_WEIGHT: np.zeros((classes, thresholds.HEAD_WIDTH), np.float32),
    }


def is_trained(weights: Tensors) -> bool:
    return head.OUT_WEIGHT in weights and bool(weights[head.OUT_WEIGHT].any())


def _solved(job: Aggregate, progress: GlobalState, total: Moments, blobs: Blobs) -> GlobalState:
    adopted = progress.adopted
    if (
        adopted
        and not _is_adopted_generation(progress)
        and set(adopted.weights.classes) & set(job.classes) - set(total.classes)
    ):
        return progress  # the old generation serves until the new one has every class
    if not total.classes:
        return progress.begin("head", head=None, candidate=None, due=False)
    old = read(blobs, progress.head.exact) if progress.head else {}
    known = codec.unpack_names(old[CLASSES]) if old else []
    if not set(known) <= set(total.classes):
        old, known, progress = {}, [], progress.begin("head", trained=progress.backbone)
    classes = known + sorted(set(total.classes) - set(known))
    # The hidden layer was trained on one standardisation, so that stays as long as the layer does.
    standard = {name: old[name] for name in (head.MEAN, head.SCALE)} if is_trained(old) else None
    weights = lda.solve(total, classes, standard or lda.standardisation(total))
    weights |= fedavg.with_rows({name: old[name] for name in head.TRAINED if old}, len(classes))
    if progress.stage == "rest" and (classes != known or job.samples >= NEW_DATA * progress.settled_samples):
        progress = progress.begin("head")
    if progress.optimiser and classes != known:
        memory = fedavg.with_rows(read(blobs, progress.optimiser), len(classes))
        progress = progress.changed(optimiser=write(blobs, memory), best=0.0, stale=0)
    version = publish(blobs, trainable(weights, job.trial.seed), progress.head if old else None)
    return progress.changed(head=version, due=True)


def _is_adopted_generation(progress: GlobalState) -> bool:
    backbone = progress.adopted and progress.adopted.backbone
    return bool(backbone and backbone.model == progress.subject("statistics"))


def _weight(_part: ClientUpdate, update: Tensors) -> float:
    """The classes' worth of data behind a gradient, as the node reckons it from the fleet's counts."""
    weight = update.get(head.GRADIENT_WEIGHT, np.zeros(()))
    if weight.shape or not 0 < weight <= len(update.get(head.OUT_WEIGHT, ())):
        raise PeerError(f"its gradient claims the weight {weight}")
    return float(weight)
