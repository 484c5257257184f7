"""Lays a timeline out as whole days on an even grid, and tells gaps from nights."""

import math
from datetime import date, timedelta
from typing import NamedTuple

import numpy as np

from sunfed.units import DAY_S
from sunfed_emulator.solar.stamps import EPOCH
from sunfed_emulator.solar.timeline import FAINT, Timeline

GRID_STEPS_S = (600.0, 900.0, 1200.0, 1800.0, 3600.0)  # finer steps would only slow the emulator
NEAR_DAYS = 7  # on each side, for what is typical at a time of day
DUSK = 1 / 3  # of the peak: a logger that sleeps at night is below this in its first and last row


class Days(NamedTuple):
    """Arrays have a row for each day."""

    first: date
    step_s: float
    power: np.ndarray  # where there is no reading, what is typical of that time on the nearest days
    gaps: np.ndarray  # no reading, at a time that has daylight
    air_c: np.ndarray | None

    def day(self, index: int) -> date:
        return self.first + timedelta(days=int(index))


def whole_days(line: Timeline) -> Days:
    step_s = next((step_s for step_s in GRID_STEPS_S if step_s >= line.step_s), GRID_STEPS_S[-1])
    begin_s, end_s = line.begins_s[0], line.begins_s[-1] + line.lengths_s[-1]
    first, last = math.floor(begin_s / DAY_S), math.ceil(end_s / DAY_S)
    edges_s = np.arange(first * DAY_S, last * DAY_S + 1, step_s)
    shape = last - first, -1
    energy = _per_slot(line, np.nan_to_num(line.power), edges_s).reshape(shape)
    covered_s = _per_slot(line, np.isfinite(line.power), edges_s).reshape(shape)
    middles_s = (edges_s[1:] - step_s / 2).reshape(shape)
    outside = (middles_s < begin_s) | (middles_s > end_s)
    period_s = None
    if len(energy) > 1 and abs(end_s - begin_s - (len(energy) - 1) * DAY_S) < 1:
        # Whole days that were cut at another zone's midnight: the odd hours go round to the other end.
        odd, other, keep = (0, -1, slice(1, None)) if begin_s % DAY_S > DAY_S / 2 else (-1, 0, slice(-1))
        energy[other] += energy[odd]
        covered_s[other] += covered_s[odd]
        energy, covered_s, middles_s = energy[keep], covered_s[keep], middles_s[keep]
        outside, period_s = np.zeros_like(energy, dtype=bool), len(energy) * DAY_S
    absent = covered_s < 0.51 * step_s
    power = np.where(absent, np.nan, np.maximum(energy, 0) / np.maximum(covered_s, 1))
    gaps = absent
    if absent.any():
        typical = _typical(power)
        power = np.where(absent, typical, power)
        peak = typical.max(axis=1, keepdims=True)
        gaps = absent & ((typical > FAINT * peak) | (peak == 0))
    whole = ~(gaps & outside).any(axis=1)  # only the first and the last day can be cut short
    air_c = None
    if line.air_c is not None:
        read = np.isfinite(line.air_c)
        air_c = np.interp(middles_s[whole], line.begins_s[read] + line.step_s / 2, line.air_c[read], period=period_s)
    first_day = EPOCH + timedelta(days=middles_s[whole.argmax(), 0] // DAY_S)
    return Days(first_day, step_s, power[whole], gaps[whole], air_c)


def _per_slot(line: Timeline, rate: np.ndarray, edges_s: np.ndarray) -> np.ndarray:
    """Integrate over each slot a rate that is constant within each interval."""
    amounts = rate * line.lengths_s
    before = np.cumsum(amounts) - amounts
    current = np.maximum(np.searchsorted(line.begins_s, edges_s, side="right") - 1, 0)
    within_s = np.clip(edges_s - line.begins_s[current], 0, line.lengths_s[current])
    slots = np.diff(before[current] + rate[current] * within_s)
    return np.where(slots > 1e-14 * amounts.sum(), slots, 0.0)  # rounding must not light up the night


def _typical(power: np.ndarray) -> np.ndarray:
    """The mean at each time of day over the nearest days that have any light, however long an outage lasts."""
    lit = np.flatnonzero((power > 0).any(axis=1))
    if not len(lit):
        return np.zeros_like(power)
    place = np.searchsorted(lit, np.arange(len(power)))
    low, high = np.maximum(place - NEAR_DAYS, 0), np.minimum(place + NEAR_DAYS, len(lit))

    def near(values: np.ndarray) -> np.ndarray:
        running = np.pad(np.cumsum(values[lit], axis=0), ((1, 0), (0, 0)))
        return running[high] - running[low]

    counts = near(np.isfinite(power))
    typical = near(np.nan_to_num(power)) / np.maximum(counts, 1)
    for day in np.flatnonzero((counts == 0).any(axis=1)):
        _fill_unseen(typical[day], np.flatnonzero(counts[day]))
    return typical


def _fill_unseen(day: np.ndarray, seen: np.ndarray) -> None:
    """Times that no nearby day has a reading for are night if they last hours and the light fades on both sides."""
    following = np.append(seen[1:], seen[0] + len(day))
    peak = day.max()
    for before, after in zip(seen[following - seen > 1], following[following - seen > 1], strict=True):
        sides = day[before], day[after % len(day)]
        night = after - before > len(day) / 8 and max(sides) < DUSK * peak
        day[np.arange(before + 1, after) % len(day)] = 0 if night else np.linspace(*sides, after - before + 1)[1:-1]
