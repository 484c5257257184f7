"""`sunfed coordinator`: the round loop on a real broker."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sunfed.blobs import Blobs
from sunfed.errors import InputError
from sunfed.history import Round
from sunfed.jobs import attempt
from sunfed.messages import COORDINATOR
from sunfed.records import Record
from sunfed.service import Service
from sunfed.settings import read_toml, validate
from sunfed.task import Workbench
from sunfed_coordinator import aggregation
from sunfed_coordinator.rounds import Coordinator
from sunfed_coordinator.settings import CoordinatorSettings
from sunfed_coordinator.state import FleetState
from sunfed_coordinator.versions import Revise

logger = logging.getLogger(__name__)


def run_job(blobs: Blobs, worker: Callable[[Record], Record], job: Record) -> Record:
    """Aggregate here, in NumPy. Only creating and evaluating a model need the worker."""
    return attempt(aggregation.revise, job, blobs) if isinstance(job, Revise) else worker(job)


def check_input(coordinator: Coordinator) -> None:
    if coordinator.failure and coordinator.failure.cause == "input":
        raise InputError(coordinator.failure.reason)


def serve(config: Path) -> None:
    settings = validate(CoordinatorSettings, read_toml(config), config)
    folder = Path(settings.state_dir)
    bench = Workbench(task=settings.task, compute=settings.compute, seed=settings.seed, folder=str(folder / "work"))
    service = Service(COORDINATOR, folder, settings.broker, bench, None)
    service.run_job = partial(run_job, service.blobs, service.worker.run)
    _check_same_task(service, settings)
    coordinator = Coordinator(settings, service.saved())

    def running() -> bool:
        if not coordinator.state.round:  # later, a trial is worth more than its test folder
            check_input(coordinator)
        return not coordinator.finished

    logger.info("Method %s, %d rounds so far. Waiting for offers", settings.method, coordinator.state.round)
    service.run(coordinator, _log_round, running)


class _Subject(Record):
    name: str
    model: str | None
    image_px: int | None


def _check_same_task(service: Service, settings: CoordinatorSettings) -> None:
    """A stored model must not silently go on under settings that describe another."""
    subject, saved = _Subject(**settings.task.model_dump(include=set(_Subject.model_fields))), service.saved()
    if saved.get("state", {}).get("round"):
        for key, value in subject.model_dump().items():
            if value != saved["subject"][key]:
                raise InputError(
                    f"task.{key} = {value!r}, but the model in {settings.state_dir} was made with "
                    f"{saved['subject'][key]!r}. Change it back, or set another state_dir for a new trial."
                )
    elif saved.get("subject") != subject.model_dump():
        service.store.save(COORDINATOR, "state", FleetState())
        service.store.save(COORDINATOR, "subject", subject)


def _log_round(row: Record) -> None:
    if isinstance(row, Round):
        accuracy = "" if row.accuracy is None else f", accuracy {row.accuracy:.1%}"
        note = row.note and f" ({row.note})"
        logger.info("Round %d: %d of %d nodes%s%s", row.number, len(row.contributions), row.offers, accuracy, note)
