"""A scenario: the settings of one emulated run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from sunfed.errors import InputError
from sunfed.settings import parse_overrides, read_toml, validate
from sunfed.task import ComputeSettings, TaskSettings
from sunfed_agent.control.settings import BudgetSettings
from sunfed_coordinator.trial import Trial
from sunfed_emulator.hardware import CitySettings, FleetSettings, LinkSettings
from sunfed_emulator.solar import SolarSettings

BUNDLED = Path(__file__).parent / "scenarios"


class Scenario(Trial):
    days: Annotated[int, Field(ge=1, le=7320)] = 15
    transport: Literal["memory", "mqtt"] = "memory"
    task: TaskSettings = TaskSettings()
    fleet: FleetSettings = FleetSettings()
    city: CitySettings | None = None
    solar: SolarSettings = SolarSettings()
    link: LinkSettings = LinkSettings()
    budget: BudgetSettings = BudgetSettings()
    compute: ComputeSettings = ComputeSettings()


def load_scenario(name_or_path: str, assignments: Iterable[str] = ()) -> Scenario:
    bundled = {path.stem: path for path in sorted(BUNDLED.glob("*.toml"))}
    path = bundled.get(name_or_path, Path(name_or_path))
    if not path.exists():
        raise InputError(f"There is no scenario {name_or_path}. Give a TOML file, or one of: {', '.join(bundled)}.")
    return validate(Scenario, read_toml(path), path, parse_overrides(assignments))
