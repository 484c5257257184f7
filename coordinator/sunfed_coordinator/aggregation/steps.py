"""The coordinator's one job: from the state so far and some updates, to the state after them."""

from collections.abc import Callable

from sunfed.records import Blob
from sunfed.storage.blobs import Blobs
from sunfed_coordinator.aggregation import check_step, head_step, statistics_step, train_step, transitions
from sunfed_coordinator.state.progress import Aggregate, Aggregated, GlobalState

STEPS: dict[str, Callable[[Aggregate, GlobalState, Blobs], Aggregated]] = {
    "statistics": statistics_step.run,
    "check": check_step.run,
    "head": head_step.run,
    "train": train_step.run,
    "grow": train_step.grow,
    "nominate": transitions.nominate,
    "rest": transitions.rest,
    "tune": transitions.tune,
    "give up": transitions.give_up,
    "roll back": transitions.roll_back,
    "withdraw": transitions.withdraw,
    "rename": transitions.rename,
}


def aggregate(job: Aggregate, blobs: Blobs) -> Aggregated:
    if isinstance(job.progress, Blob):
        return Aggregated(progress=transitions.begin(job, job.progress, blobs))
    return STEPS[job.step](job, job.progress, blobs)
