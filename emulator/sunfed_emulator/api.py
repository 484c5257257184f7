"""The emulator from Python: one call for a run, and one for a comparison. Bad input raises `InputError`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sunfed.config.loader import nested
from sunfed.errors import InputError
from sunfed_emulator import run
from sunfed_emulator.compare import comparison
from sunfed_emulator.compare.comparison import Comparison
from sunfed_emulator.compare.plan import Request, split_values
from sunfed_emulator.resuming import Origin
from sunfed_emulator.scenario import load_scenario

__all__ = ["Comparison", "InputError", "compare", "emulate"]


def emulate(scenario: str | Path, out: str | Path, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Do what `sunfed emulate` does, and return the summary.

    Args:
        scenario: A TOML file or a bundled name.
        out: The run's folder.
        settings: Changes to the scenario, such as `{"method": "eca-fl", "fleet.nodes": 50}`.
    """
    name, overrides = os.fspath(scenario), nested(_plain(settings or {}))
    return run.emulate(load_scenario(name, overrides), Path(out), origin=Origin.of(name, overrides))


def compare(
    scenario: str | Path,
    out: str | Path,
    methods: Iterable[str] = (),
    seeds: int = 1,
    *,
    settings: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    jobs: int | None = None,
    ray: str | None = None,
) -> Comparison:
    """Do what `sunfed compare` does. A run that fails is listed in the result's `failures`.

    Args:
        scenario: A TOML file or a bundled name.
        out: The comparison's folder. Runs that it already holds are not done again.
        methods: Presets or plug-ins; none means the scenario's own.
        seeds: How many, counted from the setting `seed`.
        settings: Changes to the scenario, for every run.
        sweep: The values to try for each key, such as `{"selection.alpha": [0.2, 0.5, 0.8]}`.
        jobs: The most runs at once.
        ray: The address of a Ray cluster to run on.
    """
    names = split_values(methods) if isinstance(methods, str) else list(methods)
    swept = {key: _values(key, values) for key, values in (sweep or {}).items()}
    request = Request(os.fspath(scenario), names, seeds, nested(_plain(settings or {})), swept)
    return comparison.compare(request, Path(out), jobs, ray)


def _values(key: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"sweep[{key!r}] = {values!r}: it must be a list of the values to try.")
    return [_plain(value) for value in values]


def _plain(value: Any) -> Any:
    """As a TOML file would give it. It has no None, so an empty text takes a value back."""
    if hasattr(value, "tolist"):  # NumPy's
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if value is None:
        return ""
    return value if isinstance(value, int | float) else str(value)
