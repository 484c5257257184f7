"""Takes the head's gradient over a node's cached features."""

import numpy as np

from sunfed.config import thresholds
from sunfed.config.task import Shard
from sunfed.data.disclosure import DisclosureLog
from sunfed.errors import InputError
from sunfed.learning.features.cache import DamagedSegment
from sunfed.learning.jobs.context import JobContext
from sunfed.learning.jobs.node_data import (
    disclosure_log,
)
from sunfed.learning.schedule import Stop
from sunfed.privacy.masking import secret_generator
from sunfed.protocol.jobs import WorkJob, WorkResult
from sunfed.tensors import head, head_gradient
from sunfed.tensors.codec import CLASSES, unpack_names
from sunfed.tensors.deltas import make_update


def run(context: JobContext, job: WorkJob, shard: Shard | None, _stop: Stop | None) -> WorkResult:
    """Use only samples that the statistics already cover, so that the hold-back holds here too."""
    weights, data = context.model(job.models["head"].blob), context.dataset("train")
    generation = job.models["backbone"].model
    uploads = next((uploads for uploads in job.stock.books if uploads.generation == generation), None)
    samples = context.samples(shard, job.stock.ledger).training()
    cache = context.cache(shard, generation, job.card.features)
    targets = data.targets(unpack_names(weights[CLASSES]), samples.rows)
    covered = (disclosure_log(context, uploads) if uploads else DisclosureLog()).covers(samples, data.classes)
    usable = np.flatnonzero(covered & cache.has(samples.keys) & (targets >= 0))
    if len(usable) < job.privacy.upload_samples:
        raise InputError(
            f"the head needs cached features of {job.privacy.upload_samples} samples, and {len(usable)} are here. "
            "Raise compute.cache_mb, or make room on the disk"
        )
    # One more sample changes every sample's dropout, so it does not stand alone in the difference of two gradients.
    random = secret_generator(samples.keys[usable], targets[usable], job.seed)
    fleet_counts = weights.get(head.COUNTS, np.zeros(len(weights[head.BIAS]), np.int64))
    limit = max(thresholds.HEAD_SAMPLES, job.privacy.upload_samples)
    chosen, importance = head_gradient.draw(targets[usable], fleet_counts, limit, random)
    try:
        features = cache.read(samples.keys[usable[chosen]])
    except DamagedSegment:  # draw from what is left. The next scan finds the loss, and has it computed again
        return run(context, job, shard, _stop)
    gradient = head_gradient.gradient(weights, features, targets[usable[chosen]], importance, random)
    zeros = {name: np.zeros_like(values) for name, values in gradient.items()}
    is_rounded, residual = True in job.recipe.int8, context.read(job.residual) if job.residual else {}
    # The last layer is small, and the nodes' gradients of it nearly cancel, so their signs would be mostly noise.
    last = {head.OUT_WEIGHT: gradient.pop(head.OUT_WEIGHT)}
    update, residual = make_update(zeros, gradient, {}, job.card.precision(is_rounded), residual)
    finer, residual = make_update(zeros, last, {}, "int8" if is_rounded else "exact", residual)
    update |= finer
    update[head.GRADIENT_WEIGHT] = np.asarray(min(float(importance.sum()), len(fleet_counts)))
    return WorkResult(
        update=context.write(update), samples=len(chosen), residual=context.keep(residual) if residual else None
    )
