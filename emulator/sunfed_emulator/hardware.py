"""The settings of emulated hardware."""

from typing import Annotated

from pydantic import Field

from sunfed.radio import RadioSettings
from sunfed.records import Amount, Record, Share
from sunfed.settings import NameOrLocation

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
