"""Turns stamped readings into intervals of mean power, in the site's standard time."""

from typing import NamedTuple

import numpy as np

from sunfed.errors import InputError
from sunfed.units import DAY_S, HOUR_S
from sunfed_emulator.solar.readings import Readings
from sunfed_emulator.solar.settings import ReaderSettings

MAX_STEP_S = 3 * HOUR_S
MAX_YEARS = 40
NOON_ERROR_H = 2.5  # wide zones, summer time and panels that face west all stay within this
FAINT = 0.05  # of the peak: night or twilight
_STEPS_BEFORE_STAMP = {"start": 0.0, "middle": 0.5, "end": 1.0}


class Timeline(NamedTuple):
    """Intervals are in order and do not overlap. Power is in W or W/m2, and NaN where missing."""

    begins_s: np.ndarray
    lengths_s: np.ndarray
    power: np.ndarray
    air_c: np.ndarray | None
    step_s: float
    stamp: str
    utc_offset_h: float | None


def lay_out(readings: Readings, settings: ReaderSettings, notes: list[str]) -> Timeline:
    known = readings.format
    local_s, offset_h, site_known = _standard_time(readings, settings, notes)
    order = _distinct(local_s, readings, notes)
    local_s, values = local_s[order], np.maximum(readings.values[order], 0)
    step_s = _step_s(local_s)
    lengths_s = np.append(np.diff(local_s), step_s)
    lengths_s[lengths_s > 1.5 * step_s] = step_s  # a logger's clock jitters; anything longer is a row left out
    power = values * (1000 if readings.unit.startswith("k") else 1)
    if "Wh" in readings.unit:
        _refuse_counter(values, readings.column, (local_s[-1] - local_s[0]) / DAY_S)
        power = power * HOUR_S / lengths_s
    stamp = settings.stamp or known.stamp or "start"
    begins_s = local_s + known.shift_h * HOUR_S - _STEPS_BEFORE_STAMP[stamp] * step_s
    late_h = 0.0 if site_known else _late_h(begins_s + lengths_s / 2, np.nan_to_num(power) * lengths_s)
    if abs(late_h) > NOON_ERROR_H:
        peak = f"The sun peaks near {round(12 + late_h) % 24:02}:00"
        if offset_h is not None:
            site_h = (round(offset_h - late_h) + 11) % 24 - 11
            begins_s += (site_h - offset_h) * HOUR_S
            notes.append(
                f"{peak} at UTC{offset_h:+g}, so the site is taken to be at UTC{site_h:+} (solar.utc_offset_h)."
            )
            offset_h = float(site_h)
        else:
            notes.append(f"{peak}. If the stamps are not local time, set solar.time_zone and solar.utc_offset_h.")
    air_c = None if readings.air_c is None else readings.air_c[order]
    return Timeline(begins_s, lengths_s, power, air_c, step_s, stamp, offset_h)


def _standard_time(
    readings: Readings, settings: ReaderSettings, notes: list[str]
) -> tuple[np.ndarray, float | None, bool]:
    """Return the stamps in standard time, its offset from UTC, and whether that is known to be the site's."""
    known, offsets_s = readings.format, readings.offsets_s.copy()
    site_h = known.site_offset_h if settings.utc_offset_h is None else settings.utc_offset_h
    bare = np.isnan(offsets_s)
    if settings.time_zone:
        offsets_s[bare] = _zone_offsets_s(readings.stamps_s[bare], settings.time_zone)
        if site_h is None and settings.time_zone != "UTC":
            seasons_s = readings.stamps_s[0] + np.arange(0, 365, 91) * DAY_S
            site_h = _zone_offsets_s(seasons_s, settings.time_zone).min() / HOUR_S
    elif known.stamps_offset_h is not None:
        offsets_s[bare] = known.stamps_offset_h * HOUR_S
    elif bare.all():
        if known.name != "PVWatts":
            notes.append("Stamps state no zone and are taken as local standard time (solar.time_zone).")
        return readings.stamps_s, site_h, False
    elif bare.any():
        raise InputError(f"line {readings.lines[bare][0]} states no time zone, though others do. Set solar.time_zone.")
    offset_h = float(offsets_s.min() / HOUR_S if site_h is None else site_h)  # summer time is ahead
    return readings.stamps_s - offsets_s + offset_h * HOUR_S, offset_h, site_h is not None


def _zone_offsets_s(stamps_s: np.ndarray, zone: str) -> np.ndarray:
    import pandas as pd

    clock = pd.to_datetime(stamps_s.astype(np.int64), unit="s")
    # When clocks go back an hour comes twice, first in summer time.
    zoned = clock.tz_localize(zone, ambiguous=~clock.duplicated(), nonexistent=pd.Timedelta(hours=1))
    return (clock - zoned.tz_convert(None)).total_seconds().to_numpy()


def _distinct(local_s: np.ndarray, readings: Readings, notes: list[str]) -> np.ndarray:
    """Index the rows in time order, once for each instant. Exports overlap, and a night hour repeats in autumn."""
    order = np.lexsort((np.isnan(readings.values), local_s))
    again = np.flatnonzero(np.diff(local_s[order]) == 0) + 1
    values = readings.values[order]
    clashes = again[np.abs(values[again] - values[again - 1]) > FAINT * np.nanmax(np.abs(values))]
    if len(clashes):
        one, other = readings.lines[order[clashes[0] - 1 : clashes[0] + 1]]
        raise InputError(
            f"lines {one} and {other} have the same time and different values. Keep one row for each time."
        )
    if len(again):
        notes.append(
            f"Rows left out for repeating a time: {len(again)}, the first at line {readings.lines[order[again[0]]]}."
        )
    return np.delete(order, again)


def _step_s(local_s: np.ndarray) -> float:
    if local_s[-1] - local_s[0] > MAX_YEARS * 365.25 * DAY_S:
        raise InputError(f"the rows span more than {MAX_YEARS} years. Correct the stray date, or export fewer years.")
    steps_s = np.diff(local_s)
    step_s = float(np.quantile(steps_s, 0.5, method="lower")) if len(steps_s) else DAY_S
    if step_s > MAX_STEP_S:
        raise InputError(
            f"the rows are {step_s / HOUR_S:g} hours apart, which cannot show when the sun shines. "
            f"Export a row at least every {MAX_STEP_S / HOUR_S:g} hours, or use a typical year from PVGIS."
        )
    minutes_s = round(step_s / 60) * 60.0
    return minutes_s if abs(step_s - minutes_s) < 0.05 * step_s else step_s


def _refuse_counter(values: np.ndarray, column: str, days: float) -> None:
    """Energy per row falls about as often as it rises. A meter's total only rises, apart from a daily reset."""
    changes = np.diff(values[np.isfinite(values)])
    if days > 0.9 and np.count_nonzero(changes > 0) > 4 * (np.count_nonzero(changes < 0) + 1):
        raise InputError(
            f"{column!r} is a running total. Set solar.column to a column of power, or export the energy of each step."
        )


def _late_h(middles_s: np.ndarray, energy: np.ndarray) -> float:
    """How long after 12:00 the day's energy is centred; 0 if there is no clear day and night."""
    centre = np.dot(energy, np.exp(2j * np.pi * (middles_s % DAY_S / DAY_S - 0.5)))
    clear = abs(centre) > 0.5 * energy.sum() and middles_s[-1] - middles_s[0] > 0.9 * DAY_S
    return float(np.angle(centre) * 12 / np.pi) if clear else 0.0
