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
from sunfed.blobs import Blobs
from sunfed.errors import InputError
from sunfed.history import Round
from sunfed.store import FILE_NAME
from sunfed_coordinator.report import page, tables
from sunfed_emulator import summary
from sunfed_emulator.devices import build_devices
from sunfed_emulator.fleet import Fleet, Totals
from sunfed_emulator.scenario import Scenario
from sunfed_emulator.transport import open_transport

FORMAT_VERSION = 1  # of the settings, the summary and the model file in a run's folder


def emulate(
    scenario: Scenario, folder: Path, progress: Callable[[float, Round | None], None] = lambda *_: None
) -> dict[str, Any]:
    """Run a scenario into `folder`, which must be new or empty, and return its summary."""
    began_s = time.perf_counter()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        kind = "a run" if (folder / FILE_NAME).exists() else "other files"
        raise InputError(f"{folder} already holds {kind}. Give --out a new or empty folder.")
    devices = build_devices(scenario)
    with open_transport(scenario.transport, [device.name for device in devices]) as transport:
        fleet = Fleet(scenario, devices, folder, transport)
        with closing(fleet.store):
            try:
                _write_settings(scenario, folder)
                fleet.run(progress)
            except InputError:
                if fleet.latest is None:  # nothing was learnt, and the corrected command should find --out free
                    fleet.store.close()
                    shutil.rmtree(folder)
                raise
            facts = {"version": FORMAT_VERSION} | summary.summarise(fleet)
            _write_model(fleet, folder)
            tables.write_tables(fleet.store, folder, [row.record for row in fleet.store.history(Totals)])
            page.write_page(fleet.store, folder / "report.html", summary.describe(facts), summary.caveats(facts))
    facts |= {"wall_s": round(time.perf_counter() - began_s, 3), "cpu_s": round(fleet.totals().cpu_s, 3)}
    (folder / "summary.json").write_text(json.dumps(facts, indent=2) + "\n", encoding="utf-8")
    return facts


def _write_settings(scenario: Scenario, folder: Path) -> None:
    text = tomli_w.dumps(scenario.model_dump(mode="json", exclude_none=True))
    (folder / "settings.toml").write_text(text, encoding="utf-8")


def _write_model(fleet: Fleet, folder: Path) -> None:
    state = fleet.coordinator.state
    if state.version and state.created:
        model = tensors.decode(Blobs(folder / "blobs").read(state.version.whole.digest))
        metadata = {
            "version": str(FORMAT_VERSION),
            "card": state.created.card.model_dump_json(),
            "classes": json.dumps(tensors.unpack_names(model.pop(tensors.CLASSES))),
        }
        (folder / "model.safetensors").write_bytes(safetensors.numpy.save(model, metadata))
