"""Solves the head again from every node's latest statistics, less those that are outvoted."""

from dataclasses import replace

import numpy as np

from sunfed.errors import PeerError
from sunfed.storage.blobs import Blobs
from sunfed.tensors import codec, head
from sunfed.tensors.codec import CLASSES
from sunfed.tensors.sketch import Sketch
from sunfed_coordinator.aggregation import fedavg, head_step, lda, screening, strangers
from sunfed_coordinator.aggregation.publishing import publish, read, read_statistics, write
from sunfed_coordinator.state.desk import DESK
from sunfed_coordinator.state.progress import Aggregate, Aggregated, GlobalState

MAX_FEATURE = 2 * 65504.0  # nodes keep features as float16
REFIT_GROWTH = 1.2  # of the fleet's data in one step, after which the hidden layer starts again


def run(job: Aggregate, progress: GlobalState, blobs: Blobs) -> Aggregated:
    def load(digest: str) -> Sketch:
        return read_statistics(blobs, digest, job)

    digests, sites, refused = {}, {}, {}
    for part in job.parts:
        try:
            sites[part.node] = screening.Site.of(verified(load(part.blob), job.trial.round.max_samples))
            digests[part.node] = part.blob
        except PeerError as error:
            refused[part.node] = str(error)[:500]
    for other in job.others:
        if other.node not in digests and not other.left_out:
            digests[other.node], sites[other.node] = other.blob, screening.Site.of(load(other.blob))
    # The desk's few pictures are no match for a node's many, either to judge them or to be judged.
    left_out, repetitive = screening.screen({node: site for node, site in sites.items() if node != DESK})
    counted = {node: sites[node].classes for node in sorted(sites) if node not in left_out}
    faults = repetitive | left_out
    if progress.solved and len(refused) == len(job.parts):
        return Aggregated(progress=progress, refused=refused, faults=faults, counted=counted)
    sketches = (_as_few(load(digests[node])) if node in repetitive else load(digests[node]) for node in counted)
    # The hidden layer has learnt from whatever was counted before.
    tainted = any(other.classes and other.node not in counted for other in job.others)
    progress = _solved(
        job,
        progress.changed(solved=True),
        lda.pool(sketches, job.card.features),
        [sites[node] for node in counted],
        tainted,
        blobs,
    )
    notes = [f"{part.node}: {faults[part.node]}" for part in job.parts if part.node in faults]
    return Aggregated(progress=progress, refused=refused, faults=faults, counted=counted, note="; ".join(notes[:5]))


def verified(sketch: Sketch, max_samples: int) -> Sketch:
    counts = sketch.counts
    if counts.size and not 1 <= counts.min() <= counts.max() <= counts.sum() <= max_samples:
        raise PeerError(f"its statistics count {counts.min()} to {counts.max()} samples in a class")
    if np.abs(sketch.means).max(initial=0) > MAX_FEATURE or not sketch.variance().max() <= MAX_FEATURE**2:
        raise PeerError("its features are larger than any node could have stored")
    return sketch


def _as_few(sketch: Sketch) -> Sketch:
    return replace(sketch, groups=np.ones_like(sketch.groups))


def _solved(
    job: Aggregate, progress: GlobalState, total: lda.Pooled, sites: list[screening.Site], tainted: bool, blobs: Blobs
) -> GlobalState:
    # The adopted model gives way at once only if something that it has learnt is gone, and not merely awaited.
    is_outdated = progress.generation_is_adopted and (tainted or progress.forced or not job.is_partial)
    if not total.classes:
        adopted = None if is_outdated else progress.adopted
        return progress.begin("head", head=None, candidate=None, due=False, adopted=adopted)
    old = read(blobs, progress.head.exact) if progress.head else {}
    known = codec.unpack_names(old[CLASSES]) if old else []
    if tainted or not set(known) <= set(total.classes):
        forced = progress.forced or is_outdated
        old, known, progress = {}, [], progress.begin("head", trained=progress.backbone, forced=forced)
    elif head_step.is_trained(old) and total.counts.sum() >= REFIT_GROWTH * np.sum(old.get(head.COUNTS, np.inf)):
        # A layer that was fitted to the first sites never quite makes room for a large new one.
        old, progress = {}, progress.begin("head")
    classes = known + sorted(set(total.classes) - set(known))
    # The hidden layer was trained on one standardisation, so that stays as long as the layer does.
    standard = {name: old[name] for name in (head.MEAN, head.SCALE)} if head_step.is_trained(old) else None
    weights = lda.solve(total, classes, standard or lda.standardisation(total))
    weights |= strangers.limits(total, classes, sites, job.least_cosines)
    weights |= fedavg.with_rows({name: old[name] for name in head.TRAINED if old}, len(classes))
    if progress.optimiser and classes != known:
        memory = fedavg.with_rows(read(blobs, progress.optimiser), len(classes))
        progress = progress.changed(optimiser=write(blobs, memory), lead=None, stale=0)
    version = publish(blobs, head_step.trainable(weights, job.trial.seed), progress.head if old else None)
    return progress.changed(head=version, due=True)
