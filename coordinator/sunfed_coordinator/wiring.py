"""What the service and the emulator both put around the coordinator's machine."""

from collections.abc import Callable

from sunfed import plugins
from sunfed.config.methods import SELECTION_RULES
from sunfed.protocol.events import Machine
from sunfed.protocol.jobs import attempt
from sunfed.records import Record
from sunfed.runtime.arrays import one_blas_thread
from sunfed.storage.blobs import Blobs
from sunfed.storage.store import Store
from sunfed_coordinator.aggregation.steps import aggregate
from sunfed_coordinator.desk.folder import DeskFolder
from sunfed_coordinator.rounds.machine import Coordinator
from sunfed_coordinator.rounds.stations import CountsCursor, StationReceiver
from sunfed_coordinator.selection import Selector
from sunfed_coordinator.state.progress import Aggregate
from sunfed_coordinator.state.trial import Trial


def run_job(blobs: Blobs, worker: Callable[[Record], Record], job: Record) -> Record:
    """Aggregate here, in NumPy. Only creating and evaluating a model need the worker."""
    if not isinstance(job, Aggregate):
        return worker(job)
    with one_blas_thread():  # a factorisation's threads spin while they wait for each other
        return attempt(aggregate, job, blobs)


def with_stations(machine: Machine, coordinator: Coordinator, store: Store, desk: DeskFolder | None) -> Machine:
    cursors = store.history(CountsCursor)
    return StationReceiver(
        machine, coordinator.ignores, cursors, store.log_over, store.logged, desk.receive if desk else None
    )


def own_selector(trial: Trial) -> Selector | None:
    rule = trial.selection.rule
    return None if rule in SELECTION_RULES else plugins.load(rule, "selection.rule")
