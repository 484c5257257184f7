"""The coordinator's one job: from the progress so far and some updates, to the progress after them."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from sunfed.config import thresholds
from sunfed.protocol.history import Score
from sunfed.records import Blob
from sunfed.storage.blobs import Blobs
from sunfed.tensors import head
from sunfed.tensors.codec import CLASSES
from sunfed.tensors.deltas import is_statistic
from sunfed.tensors.moments import Moments
from sunfed_coordinator.aggregation import fedavg, head_steps, validation
from sunfed_coordinator.aggregation.publishing import publish, read, write
from sunfed_coordinator.state.progress import Aggregate, Aggregated, GlobalState, ModelRecord

AVERAGE_DECAY = 0.9


def aggregate(job: Aggregate, blobs: Blobs) -> Aggregated:
    if isinstance(job.progress, Blob):
        return Aggregated(progress=_begin(job, job.progress, blobs))
    return _STEPS[job.step](job, job.progress, blobs)


def _begin(job: Aggregate, first: Blob, blobs: Blobs) -> GlobalState:
    model = read(blobs, first.digest)
    if job.card.split_head:
        backbone = publish(blobs, {name: model[name] for name in model if not name.startswith((head.PREFIX, CLASSES))})
        return GlobalState(stage="head", trained=backbone, backbone=backbone)
    version = publish(blobs, model)
    return GlobalState(
        stage="train", trained=version, adopted=None if _is_staged(job) else ModelRecord(weights=version)
    )


def _grow(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    model = fedavg.with_classes(read(blobs, progress.trained.exact), job.classes)
    progress = progress.changed(trained=publish(blobs, model, progress.trained, _int8(job)), best=0.0, stale=0)
    if progress.optimiser:
        memory = fedavg.with_rows(read(blobs, progress.optimiser), len(model[head.BIAS]))
        progress = progress.changed(optimiser=write(blobs, memory))
    return Aggregated(progress=progress)


def _train(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    model, staged, settings = read(blobs, progress.trained.exact), _is_staged(job), job.trial.course
    # The papers weigh by samples. Their square root keeps one large node from deciding a round.
    weigh = math.sqrt if staged else float
    change, refused = fedavg.average(model, job.parts, partial(read, blobs), lambda part, _: weigh(part.samples))
    if not change:
        return Aggregated(progress=progress, refused=refused)
    memory = read(blobs, progress.optimiser) if progress.optimiser else {}
    for name in change if staged else ():
        if change[name].dtype.kind == "f" and not is_statistic(name):
            velocity = np.asarray(settings.server_momentum * memory.get(f"velocity/{name}", 0) + change[name])
            memory[f"velocity/{name}"], change[name] = velocity, settings.server_rate * velocity
    model, steps = fedavg.moved(model, change), progress.steps + 1
    version = publish(blobs, model, progress.trained, _int8(job))
    progress = progress.changed(trained=version, steps=steps, serial=progress.serial + 1)
    if not staged:
        progress = progress.adopt(ModelRecord(weights=version, round=job.round), job.trial.round.keep_models)
    elif not job.card.split_head:
        mean = fedavg.moving_average(head_steps.averaged(memory), model, steps - 1, AVERAGE_DECAY)
        memory |= {f"mean/{name}": values for name, values in mean.items() if name != CLASSES}
        due = steps % settings.train_steps == 0 or not progress.adopted
        progress = progress.changed(optimiser=write(blobs, memory), due=progress.due or due)
    elif steps < thresholds.TUNING_EXCHANGES:
        progress = progress.changed(optimiser=write(blobs, memory))
    else:
        progress = progress.begin("head", backbone=version, total=None, head=None, due=False)
        return Aggregated(progress=progress, refused=refused, note="fine-tuning has made a new generation")
    return Aggregated(progress=progress, refused=refused)


def _nominate(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    """The candidate is the moving average of the trained weights, which is steadier than the latest of them."""
    weights = read(blobs, (progress.head or progress.trained).exact)
    if progress.optimiser and (progress.stage == "head" or not progress.head):
        weights |= head_steps.averaged(read(blobs, progress.optimiser))
    weights.pop(head.COUNTS, None)
    if not head_steps.is_trained(weights):
        weights = {name: values for name, values in weights.items() if name not in head.TRAINED}
    # A head in closed form is small and travels exactly.
    rounded = _int8(job) and (head.OUT_WEIGHT in weights or not progress.head)
    version, adopted = publish(blobs, weights, progress.nominated, rounded), progress.adopted
    same_features = adopted and adopted.backbone and adopted.backbone.model == progress.subject("statistics")
    ranges = adopted.ranges if adopted and same_features else None
    candidate = ModelRecord(weights=version, backbone=progress.backbone, round=job.round, ranges=ranges)
    progress = progress.changed(nominated=version, candidate=candidate, due=False)
    if not adopted or progress.forced:  # it is still validated, for its score
        progress = progress.adopt(candidate, job.trial.round.keep_models)
    return Aggregated(progress=progress)


def _check(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    candidate, adopted, settings = progress.candidate, progress.adopted, job.trial.course
    assert candidate and adopted
    scores, ranges, refused = validation.judge(job.parts, 2, partial(read, blobs), job.trial.round.max_samples)
    new, old = scores if scores and not refused else (None, None)
    if ranges is not None:
        candidate = candidate.changed(ranges=write(blobs, {"ranges": ranges}))
    # A class must be validated if it was before, or if the candidate has no row for it.
    dropped = set(adopted.weights.classes) - set(candidate.weights.classes)
    validated = dropped.union(adopted.score.by_class if adopted.score else ()).intersection(job.classes)
    absent = [name for name in job.absent if name not in dropped and name not in (new.by_class if new else ())]
    if refused:  # the rest may lack a class
        note = "the candidate was not adopted, since counts were refused"
    elif unseen := sorted(validated.difference(new.by_class if new else (), absent)):
        note, new = f"the candidate was not adopted, since no node validated it on {', '.join(unseen[:5])}", None
    elif absent:
        return _check_by_statistics(job, progress.changed(candidate=candidate), blobs, scores, absent)
    elif new and old and new.validation < old.validation:
        note = f"the candidate was not adopted: {new.validation:.1%} against {old.validation:.1%} on validation data"
        progress = progress.changed(adopted=adopted.changed(score=old))
    else:
        note = "" if new else "the nodes have no validation data yet, so the model was adopted unchecked"
        progress = progress.adopt(candidate.changed(score=new, round=job.round), job.trial.round.keep_models)
    progress = progress.changed(candidate=None)
    if new and adopted.score and new.by_class.keys() != adopted.score.by_class.keys():
        progress = progress.changed(best=0.0)  # a score on other classes is no mark to beat
    if new and new.validation >= progress.best + settings.least_gain:
        progress = progress.changed(best=new.validation, stale=0)
    elif progress.steps or refused:
        progress = progress.changed(stale=progress.stale + 1)
    spent = progress.stale >= settings.patience or (progress.stage == "head" and not settings.head_steps)
    if spent and progress.stage != "rest":
        progress = _rest(job, progress, blobs)
        note = "; ".join(filter(None, [note, "validation has stopped improving"]))
    return Aggregated(progress=progress, refused=refused, note=note)


def _check_by_statistics(
    job: Aggregate, progress: GlobalState, blobs: Blobs, scores: list[Score], absent: list[str]
) -> Aggregated:
    """Judge with estimates for the absent classes. Those enter no score, and the stage's patience is not spent."""
    candidate, adopted = progress.candidate, progress.adopted
    assert candidate and adopted and progress.total
    heads = [read(blobs, model.weights.whole.digest) for model in (candidate, adopted)]
    total = Moments.unpack(read(blobs, progress.total), job.card.features)
    estimates = validation.estimated_recalls(heads, total, absent, job.trial.seed)
    counted = [list(score.by_class.values()) for score in scores] or [[], []]
    new, old = np.hstack([counted, estimates]).mean(axis=1)
    if new < old:
        outcome = f"not adopted: {new:.1%} against {old:.1%}"
    else:
        outcome, score = "adopted", scores[0] if scores else None
        progress = progress.adopt(candidate.changed(score=score, round=job.round), job.trial.round.keep_models)
    names = ", ".join(absent[:5])
    figures = f"{estimates[0].mean():.0%} recall against {estimates[1].mean():.0%}"
    note = f"no node validated {names}, so statistics stood in ({figures}); the candidate was {outcome}"
    return Aggregated(progress=progress.changed(candidate=None), note=note)


def _give_up(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    assert progress.adopted
    note = f"fine-tuning was given up, since no node could train on {', '.join(job.absent[:5])}"
    return Aggregated(progress=_restart_from(progress.adopted, job, progress.begin("rest"), blobs), note=note)


def _rest(job: Aggregate, progress: GlobalState, blobs: Blobs) -> GlobalState:
    """Whatever comes later starts from the adopted model, and not from weights that did worse."""
    progress = progress.begin("rest", settled_samples=job.samples)
    return _restart_from(progress.adopted, job, progress, blobs) if progress.adopted else progress


def _restart_from(model: ModelRecord, job: Aggregate, progress: GlobalState, blobs: Blobs) -> GlobalState:
    weights = read(blobs, model.weights.whole.digest)
    if not model.backbone:
        weights = fedavg.with_classes(weights, progress.trained.classes)
        return progress.changed(trained=publish(blobs, weights, progress.trained))
    if model.backbone.model != progress.subject("statistics"):  # nodes still have its statistics, and send them again
        progress = progress.changed(backbone=model.backbone, total=None, due=False)
    return progress.changed(trained=model.backbone, head=publish(blobs, head_steps.trainable(weights, job.trial.seed)))


def _roll_back(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    kept = [model for model in (*progress.earlier, progress.adopted) if model and model.round <= job.round]
    if not kept:
        return Aggregated(progress=progress, note=f"no model of round {job.round} or before is kept to roll back to")
    model = kept[-1]
    earlier = tuple(other for other in kept if other is not model)
    stage = "head" if job.card.split_head else "train"
    progress = progress.begin(stage, adopted=model, earlier=earlier, candidate=None, due=False)
    note = f"rolled back to the model of round {model.round}"
    return Aggregated(progress=head_steps.realigned(job, _restart_from(model, job, progress, blobs), blobs), note=note)


def _is_staged(job: Aggregate) -> bool:
    return job.trial.recipe.course == "staged"


def _int8(job: Aggregate) -> bool:
    return True in job.trial.recipe.int8


_STEPS: dict[str, Callable[[Aggregate, GlobalState, Blobs], Aggregated]] = {
    "grow": _grow,
    "train": _train,
    "statistics": head_steps.sum_statistics,
    "withdraw": head_steps.withdraw,
    "head": head_steps.descend,
    "nominate": _nominate,
    "check": _check,
    "roll back": _roll_back,
    "give up": _give_up,
}
