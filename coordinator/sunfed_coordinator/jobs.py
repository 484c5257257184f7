"""What the service and the emulator both put around the coordinator's machine."""

from collections.abc import Callable

from sunfed import plugins
from sunfed.blobs import Blobs
from sunfed.jobs import attempt
from sunfed.methods import SELECTION_RULES
from sunfed.records import Record
from sunfed.runtime.arrays import one_blas_thread
from sunfed_coordinator.learning.steps import advance
from sunfed_coordinator.progress import Advance
from sunfed_coordinator.selection import Selector
from sunfed_coordinator.trial import Trial


def run_job(blobs: Blobs, worker: Callable[[Record], Record], job: Record) -> Record:
    """Aggregate here, in NumPy. Only creating and evaluating a model need the worker."""
    if not isinstance(job, Advance):
        return worker(job)
    with one_blas_thread():  # a factorisation's threads spin while they wait for each other
        return attempt(advance, job, blobs)


def own_selector(trial: Trial) -> Selector | None:
    rule = trial.selection.rule
    return None if rule in SELECTION_RULES else plugins.load(rule, "selection.rule")
