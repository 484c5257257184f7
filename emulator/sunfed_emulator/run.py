"""One emulated run, from a scenario to a folder of results."""

import gc
import json
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import safetensors.numpy
import tomli_w
from filelock import FileLock, Timeout

from sunfed.config.loader import leaves, read_toml
from sunfed.config.task import TABLE_TASKS
from sunfed.errors import InputError
from sunfed.protocol.history import Round
from sunfed.runtime.arrays import one_blas_thread
from sunfed.storage.blobs import write_atomically
from sunfed.tensors import codec
from sunfed_coordinator.report import csv_tables
from sunfed_coordinator.report.overview import sums_by_node
from sunfed_coordinator.saved_model import load_adopted, load_state
from sunfed_emulator import summary
from sunfed_emulator.devices import build_devices
from sunfed_emulator.fleet.simulation import Fleet
from sunfed_emulator.fleet.transport import open_transport
from sunfed_emulator.scenario import Scenario

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the summary and the model file in a run's folder
SETTINGS, SUMMARY, LOCK = "settings.toml", "summary.json", ".lock"

# It is told the share of the run that is done, and the latest round.
Progress = Callable[[float, Round | None], None]


def emulate(
    scenario: Scenario, folder: Path, progress: Progress = lambda *_: None, report: bool = True
) -> dict[str, Any]:
    """Run a scenario into `folder`, and return its summary. A run that the folder already holds goes on, or is done."""
    began_s, began_cpu_s, existed = time.perf_counter(), time.process_time(), folder.exists()
    resumed = (folder / SETTINGS).exists()  # then the folder may have gained files of the user's
    with _claim(scenario, folder), _seldom_collecting():
        if (folder / SUMMARY).exists():
            logger.warning("%s had finished before. If data or code has changed since, give a new folder.", folder)
            return json.loads((folder / SUMMARY).read_bytes())
        try:
            if scenario.task.name == "none":
                facts = _energy_only(scenario, folder, progress, report)
            else:
                facts = _learn(scenario, folder, progress, report)
        except InputError:
            if not (resumed or _has_learnt(folder)):  # the corrected command should find --out as it was
                shutil.rmtree(folder, ignore_errors=True)
                if existed:
                    folder.mkdir(exist_ok=True)
            raise
        cpu_s = max(facts.get("cpu_s", 0), time.process_time() - began_cpu_s)  # a resumed run counts all its parts
        facts = {
            "version": FORMAT_VERSION,
            **facts,
            "wall_s": round(time.perf_counter() - began_s, 3),
            "cpu_s": round(cpu_s, 3),
        }
        write_atomically(folder / SUMMARY, f"{json.dumps(facts, indent=2)}\n".encode())
    return facts


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """By default, a tenth of a run goes on looking for cycles that are not there."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextmanager
def _claim(scenario: Scenario, folder: Path) -> Iterator[None]:
    """Take a new or empty folder, or one with this very run in it. Any other is left as it is."""
    path, table = folder / SETTINGS, scenario.model_dump(mode="json", exclude_none=True)
    if folder.exists() and (not folder.is_dir() or (not path.exists() and _has_files(folder))):
        raise InputError(f"{folder} already holds other files. Give --out a new or empty folder.")
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / LOCK, timeout=0))
            if not path.exists():
                write_atomically(path, tomli_w.dumps(table).encode())
        except Timeout as error:
            raise InputError(f"Another run is under way in {folder}. Wait for it, or give another --out.") from error
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}. Give --out a folder that you can write to.") from error
        old, new = dict(leaves(read_toml(path))), dict(leaves(table))
        for key in sorted(old.keys() | new.keys(), key=lambda key: (key != "method", key)):
            if old.get(key) != new.get(key):
                raise InputError(
                    f"{folder} holds a different run: its {key} is {old.get(key)!r}, not {new.get(key)!r}. "
                    f"Give --out a new folder, or give {path} as the scenario to go on with that run."
                )
        yield


def _has_files(folder: Path) -> bool:
    return any(not path.name.startswith((LOCK, f".{SETTINGS}")) for path in folder.iterdir())


def _energy_only(scenario: Scenario, folder: Path, progress: Progress, report: bool) -> dict[str, Any]:
    from sunfed_emulator.energy import energy_run

    return energy_run.run(scenario, folder, progress, report)


def _learn(scenario: Scenario, folder: Path, progress: Progress, report: bool) -> dict[str, Any]:
    devices = build_devices(scenario)
    with open_transport(scenario.transport, [device.name for device in devices]) as transport:
        fleet = Fleet(scenario, devices, folder, transport)
        # Idle BLAS threads spin, and the perceptrons' products are too small to share out.
        with closing(fleet.store), one_blas_thread() if scenario.task.name in TABLE_TASKS else nullcontext():
            fleet.run(progress)
            facts = summary.summarise(fleet)
            csv_tables.write_tables(fleet.store, folder, sums := sums_by_node(fleet.store))
            if report:
                from sunfed_coordinator.report import page

                page.write_page(
                    fleet.store, folder / "report.html", summary.describe(facts), summary.caveats(facts), sums
                )
    if _has_learnt(folder):
        _write_model(folder)
    shutil.rmtree(folder / "work", ignore_errors=True)  # caches, which only a run under way has a use for
    return facts


def _has_learnt(folder: Path) -> bool:
    progress = load_state(folder).progress
    return bool(progress and progress.adopted and progress.adopted.round)


def _write_model(folder: Path) -> None:
    card, model, _ = load_adopted(folder)
    classes = json.dumps(codec.unpack_names(model.pop(codec.CLASSES)))
    metadata = {"version": str(FORMAT_VERSION), "card": card.model_dump_json(), "classes": classes}
    (folder / "model.safetensors").write_bytes(safetensors.numpy.save(model, metadata))
