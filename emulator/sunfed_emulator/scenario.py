"""A scenario: the settings of one emulated run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from sunfed.errors import InputError
from sunfed.methods import BudgetSettings
from sunfed.radio import RadioSettings
from sunfed.records import Amount, Record, Share
from sunfed.settings import NameOrLocation, parse_overrides, read_toml, validate
from sunfed.task import ComputeSettings, TaskSettings
from sunfed_coordinator.trial import Trial
from sunfed_emulator.solar import SolarSettings

BUNDLED = Path(__file__).parent / "scenarios"

Positive = Annotated[float, Field(gt=0)]
Range = tuple[Positive, Positive]


class FleetSettings(Record):
    nodes: Annotated[int, Field(ge=1, le=100_000)] = 5
    battery_wh: Annotated[float, Field(gt=0, le=1e6)] = 240
    base_load_w: Annotated[float, Field(ge=0, le=1e4)] = 5
    start_charge: Share = 0.5
    restart_charge: Annotated[float, Field(gt=0, le=1)] = 0.10
    efficiency: Annotated[float, Field(gt=0, le=1)] = 0.95  # of charging, and again of discharging
    work_scale: Annotated[float, Field(gt=0, le=1e9)] = 1
    profile: NameOrLocation = "orin-nano"


class CitySettings(Record):
    """ECA-FL's devices, in place of boards. Each draws its values uniformly from these ranges (its Table 2)."""

    battery_j: Range = (8.0, 30.0)
    transmit_w: Range = (0.2, 1.0)
    cycle_j: Range = (1e-9, 5e-9)  # κ
    sample_cycles: Range = (500, 1500)  # C
    payload_bits: Positive = 2e6


class LinkSettings(RadioSettings):
    # Rates are log-normal about `rate_bps`: these are the sigmas between nodes, and between one node's rounds.
    spread: Annotated[Amount, Field(le=2)] = 0
    jitter: Annotated[Amount, Field(le=2)] = 0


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
