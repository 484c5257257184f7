"""Reads a solar file, and says what it holds."""

from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sunfed.errors import InputError
from sunfed.units import HOUR_S, WH_J
from sunfed_emulator.solar.days import Days, whole_days
from sunfed_emulator.solar.formats import plane_of
from sunfed_emulator.solar.readings import read_rows
from sunfed_emulator.solar.settings import ReaderSettings
from sunfed_emulator.solar.sheet import find_sheet
from sunfed_emulator.solar.timeline import lay_out

MAX_FILE_BYTES = 400_000_000  # ten years of one-minute rows, at 75 bytes each
LISTED_GAPS = 20


class Trace(NamedTuple):
    format: str
    column: str
    rows: int
    missing: int  # rows without a value
    step_s: float
    stamp: str
    utc_offset_h: float | None
    total_wh: float  # per square metre for irradiance; negative readings count as 0, and nothing is filled in
    irradiance: bool
    rated_w: float | None
    typical: bool  # the year is a stand-in
    days: Days
    notes: tuple[str, ...]

    def name_day(self, day: date) -> str:
        """Spell a day as `solar.start` takes it."""
        return f"{day:%m-%d}" if self.typical else str(day)

    def name_slot(self, slot: int) -> str:
        moment = datetime.combine(self.days.first, time()) + timedelta(seconds=slot * self.days.step_s)
        return f"{self.name_day(moment.date())} {moment:%H:%M}"


def read_trace(path: Path, settings: ReaderSettings) -> Trace:
    try:
        if not path.is_file():
            raise InputError("there is no such file. Give the path of a solar file.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"files are read up to {MAX_FILE_BYTES // 10**6} MB. Export fewer columns or years.")
        # Stamps and numbers are ASCII, so another code page can only spoil a label.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            readings = read_rows(find_sheet(file), settings)
        notes = readings.notes
        line = lay_out(readings, settings, notes)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a solar file that can be read.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    days = whole_days(line)
    if len(dark := np.flatnonzero(~days.power.any(axis=1) & ~days.gaps.any(axis=1))):
        notes.append(
            f"Days that read 0 throughout: {len(dark)}, the first on {days.day(dark[0]):%m-%d}. "
            "They count as dark; if the logger was down, empty their cells."
        )
    return Trace(
        format=readings.format.name,
        column=readings.column,
        rows=len(readings.values),
        missing=int(np.isnan(readings.values).sum()),
        step_s=line.step_s,
        stamp=line.stamp,
        utc_offset_h=line.utc_offset_h,
        total_wh=float(np.nansum(line.power * line.lengths_s) / WH_J),
        irradiance=readings.unit.endswith("m2"),
        rated_w=readings.format.rated_w,
        typical=readings.typical,
        days=days,
        notes=tuple(notes),
    )


def describe(trace: Trace) -> dict[str, Any]:
    """Days and times are in local standard time. Daily figures are in `unit`, with gaps filled as typical."""
    days = trace.days
    scale = 1e-3 if trace.irradiance else 1.0
    daily = days.power.sum(axis=1) * days.step_s / WH_J * scale
    months = np.array([days.day(index).month for index in range(len(daily))])
    bounds = np.flatnonzero(np.diff(days.gaps.ravel(), prepend=False, append=False)).reshape(-1, 2)
    return {
        "format": trace.format,
        "column": trace.column,
        "rows": trace.rows,
        "step_minutes": round(trace.step_s / 60, 4) if trace.step_s % 60 else round(trace.step_s / 60),
        "total": round(trace.total_wh * scale, 6),
        "unit": f"kWh/m2 {plane_of(trace.column)}".strip() if trace.irradiance else "Wh",
        "missing": trace.missing,
        "stamp": trace.stamp,
        "utc_offset_h": trace.utc_offset_h,
        "days": len(daily),
        "first_day": trace.name_day(days.first) if len(daily) else None,
        "daily_mean": round(daily.mean(), 4) if len(daily) else None,
        "daily_mean_by_month": {f"{month:02}": round(daily[months == month].mean(), 4) for month in np.unique(months)},
        "gap_count": len(bounds),
        "gap_hours": round(days.gaps.sum() * days.step_s / HOUR_S, 2),
        "gaps": [[trace.name_slot(int(slot)) for slot in gap] for gap in bounds[:LISTED_GAPS]],
        "notes": list(trace.notes),
    }
