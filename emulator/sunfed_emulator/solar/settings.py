"""Where the sun comes from, and how to read a file that leaves something unsaid."""

import datetime
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator, model_validator

from sunfed.records import Record
from sunfed.settings import NameOrLocation

SYNTHETIC, NONE = "synthetic", "none"
LEAP_YEAR = 2000  # stands in when a start has no year, so that 02-29 is a date


class ReaderSettings(Record):
    """Each key overrides what a file says, or supplies what it does not."""

    column: str | None = None
    time_column: str | None = None
    unit: Literal["W", "kW", "Wh", "kWh", "W/m2", "Wh/m2"] | None = None
    day_first: bool | None = None
    decimal: Literal[".", ","] | None = None
    stamp: Literal["start", "middle", "end"] | None = None
    time_zone: str | None = None  # of stamps that state none
    utc_offset_h: Annotated[float, Field(ge=-12, le=14)] | None = None  # the site's standard time

    @field_validator("time_zone")
    @classmethod
    def _known_zone(cls, name: str | None) -> str | None:
        try:
            return name and ZoneInfo(name).key
        except (KeyError, ValueError, OSError) as error:
            raise ValueError("it must be a zone's name, such as UTC or Europe/Amsterdam") from error


class SolarSettings(ReaderSettings):
    trace: NameOrLocation | Annotated[tuple[NameOrLocation, ...], Field(min_length=1)] = SYNTHETIC
    start: str | None = None
    daily_wh: Annotated[float, Field(ge=0, le=1e9)] | None = None
    panel_w: Annotated[float, Field(ge=0, le=1e9)] | None = None  # at 1000 W/m2
    latitude_deg: Annotated[float, Field(ge=-90, le=90)] = 35.0
    cloudiness: Annotated[float, Field(ge=0, le=0.8)] = 0.3  # the share of clear-sky light that clouds take
    repeat: bool = False
    gaps: Literal["refuse", "typical", "dark"] = "refuse"

    @field_validator("start", mode="before")
    @classmethod
    def _a_day(cls, start: Any) -> str | None:
        if start is None:
            return None
        try:
            parse_start(str(start))  # TOML hands over an unquoted date as a date
        except ValueError as error:
            raise ValueError('it must be a day, written "06-01" (month first) or "2023-06-01"') from error
        return str(start)

    @model_validator(mode="after")
    def _one_scale(self) -> "SolarSettings":
        if self.daily_wh is not None and self.panel_w is not None:
            raise ValueError("solar.daily_wh and solar.panel_w both set the panel's size. Keep one")
        return self


def parse_start(start: str) -> tuple[datetime.date, bool]:
    """Return the day, and whether its year was given."""
    has_year = start.count("-") == 2
    return datetime.datetime.strptime(start if has_year else f"{LEAP_YEAR}-{start}", "%Y-%m-%d").date(), has_year
