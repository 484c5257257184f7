"""One emulated run, from a scenario to a folder of results."""

import json
import shutil
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import safetensors.numpy
import tomli_w

from sunfed import tensors
from sunfed.errors import InputError
from sunfed.history import Round
from sunfed.store import FILE_NAME
from sunfed_coordinator.adopted import load_adopted, load_state
from sunfed_coordinator.report import page, tables
from sunfed_emulator import summary
from sunfed_emulator.devices import build_devices
from sunfed_emulator.fleet import Fleet, Totals
from sunfed_emulator.scenario import Scenario
from sunfed_emulator.transport import open_transport

FORMAT_VERSION = 1  # of the settings, the summary and the model file in a run's folder

# It is told the share of the run that is done, and the latest round.
Progress = Callable[[float, Round | None], None]


def emulate(scenario: Scenario, folder: Path, progress: Progress = lambda *_: None) -> dict[str, Any]:
    """Run a scenario into `folder`, which must be new or empty, and return its summary."""
    began_s = time.perf_counter()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        kind = "a run" if (folder / FILE_NAME).exists() else "other files"
        raise InputError(f"{folder} already holds {kind}. Give --out a new or empty folder.")
    existed, began_cpu_s = folder.exists(), time.process_time()
    try:
        _write_settings(scenario, folder)
        facts = {"version": FORMAT_VERSION} | (_energy_only if scenario.task.name == "none" else _learn)(
            scenario, folder, progress
        )
    except InputError:
        if not _has_learnt(folder):  # the corrected command should find --out as it was
            shutil.rmtree(folder, ignore_errors=True)
            if existed:
                folder.mkdir(exist_ok=True)
        raise
    facts |= {"wall_s": round(time.perf_counter() - began_s, 3), "cpu_s": round(time.process_time() - began_cpu_s, 3)}
    (folder / "summary.json").write_text(json.dumps(facts, indent=2) + "\n", encoding="utf-8")
    return facts


def _energy_only(scenario: Scenario, folder: Path, progress: Progress) -> dict[str, Any]:
    from sunfed_emulator import energy_only

    return energy_only.run(scenario, folder, progress)


def _learn(scenario: Scenario, folder: Path, progress: Progress) -> dict[str, Any]:
    devices = build_devices(scenario)
    with open_transport(scenario.transport, [device.name for device in devices]) as transport:
        fleet = Fleet(scenario, devices, folder, transport)
        with closing(fleet.store):
            fleet.run(progress)
            facts = summary.summarise(fleet)
            tables.write_tables(fleet.store, folder, [row.record for row in fleet.store.history(Totals)])
            page.write_page(fleet.store, folder / "report.html", summary.describe(facts), summary.caveats(facts))
    if _has_learnt(folder):
        _write_model(folder)
    shutil.rmtree(folder / "work", ignore_errors=True)  # caches, which only a run under way has a use for
    return facts


def _has_learnt(folder: Path) -> bool:
    progress = load_state(folder).progress
    return bool(progress and progress.adopted and progress.adopted.round)


def _write_settings(scenario: Scenario, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        text = tomli_w.dumps(scenario.model_dump(mode="json", exclude_none=True))
        (folder / "settings.toml").write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Give --out a folder that you can write to.") from error


def _write_model(folder: Path) -> None:
    card, model, _ = load_adopted(folder)
    classes = json.dumps(tensors.unpack_names(model.pop(tensors.CLASSES)))
    metadata = {"version": str(FORMAT_VERSION), "card": card.model_dump_json(), "classes": classes}
    (folder / "model.safetensors").write_bytes(safetensors.numpy.save(model, metadata))
