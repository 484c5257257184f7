"""Reads a table's rows as they stand: a stamp and a value each."""

import math
import re
from array import array
from collections.abc import Callable
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from sunfed.errors import InputError
from sunfed.units import DAY_S
from sunfed_emulator.solar import formats
from sunfed_emulator.solar.settings import ReaderSettings
from sunfed_emulator.solar.sheet import Rows, Sheet
from sunfed_emulator.solar.stamps import EPOCH, Fields, parse_clock, parse_date, resolve_dates, typical_days
from sunfed_emulator.solar.values import is_number, parse_column

MAX_W_M2 = 2000.0  # cloud edges can lift the sun above the 1361 W/m2 of space, but not this far
MAX_VALUE = 1e12
MISSING_W_M2 = 9999  # in EPW and TMY2
SURELY_WATTS = 1000.0  # as kilowatts, this would be a power station


class Readings(NamedTuple):
    format: formats.Format
    column: str
    unit: str
    lines: np.ndarray
    stamps_s: np.ndarray  # since 1970, on the file's clock
    offsets_s: np.ndarray  # of that clock from UTC; NaN where the stamp states none
    values: np.ndarray  # NaN where missing
    air_c: np.ndarray | None
    typical: bool  # the year is a stand-in
    notes: list[str]


class _Stamps:
    """Keeps each distinct date and time of day once, and for each row which ones it has."""

    def __init__(self) -> None:
        self.dates: list[tuple[Fields, str, int]] = []
        self.clocks: list[tuple[float, float | None]] = []
        self.row_dates, self.row_clocks, self.lines = array("i"), array("i"), array("i")
        self._date_ids: dict[str, int] = {}
        self._clock_ids: dict[str, int] = {}

    def add(self, date: str, clock: str, line: int) -> bool:
        """Say whether this was a stamp."""
        if clock not in self._clock_ids:
            if not (parsed := parse_clock(clock)):
                return False
            self._clock_ids[clock] = len(self.clocks)
            self.clocks.append(parsed)
        if date not in self._date_ids:
            if not (fields := parse_date(date)):
                return False
            self._date_ids[date] = len(self.dates)
            self.dates.append((fields, date, line))
        self.row_dates.append(self._date_ids[date])
        self.row_clocks.append(self._clock_ids[clock])
        self.lines.append(line)
        return True


def read_rows(sheet: Sheet, settings: ReaderSettings) -> Readings:
    known, notes = formats.recognise(sheet), list[str]()
    first = list(islice((entry for entry in sheet.rows if any(map(str.strip, entry[1]))), 9))
    times, split = formats.time_columns(sheet, [row for _, row in first], settings)
    if settings.column and (chosen := (formats.column_named(sheet, settings.column, "column"),)) != known.columns:
        known = known._replace(columns=chosen, rated_w=None)
    columns = known.columns or (formats.value_column(sheet, times),)
    air = formats.air_column(sheet, known)
    wanted = [*columns, *([] if air is None else [air])]
    stamps, cells = _collect(chain(first, sheet.rows), len(sheet.header), times[0], split, wanted, notes)
    if len(stamps.lines) < 2:
        raise InputError("fewer than two rows have a date and time. Export a longer period.")

    def numbers(index: int) -> np.ndarray:
        return parse_column(cells[index], stamps.lines, sheet.delimiter, settings.decimal)

    name = " + ".join(sheet.header[column] for column in columns)
    values = np.sum([numbers(index) for index in range(len(columns))], axis=0)
    if np.isnan(values).all():
        raise InputError(f"the column {name!r} holds no numbers. Export it again, or set solar.column.")
    unit = settings.unit or formats.unit_of(sheet, known, columns[0]) or _assume_watts(name, values, notes)
    _check_range(values, unit, stamps.lines)

    dates = resolve_dates(stamps.dates, settings.day_first)
    typical = typical_days(dates)
    days = np.array(typical or [(day - EPOCH).days for day in dates])[stamps.row_dates]
    clocks_s, offsets_s = np.array(stamps.clocks, dtype=float)[stamps.row_clocks].T
    time_name = formats.words(sheet.header[times[0]])
    if known.stamp is None and (clocks_s.max() == DAY_S or re.search(r"\bend(ing)?\b", time_name)):
        known = known._replace(stamp="end")
    if known.stamps_offset_h is None and re.search(r"\b(utc|gmt)\b(?! ?[-+])", time_name):
        known = known._replace(stamps_offset_h=0)
    air_c = None if air is None else _air_c(lambda: numbers(-1), sheet.header[air], notes)
    stand_in = bool(typical) or (known.name == "PVWatts")
    lines = np.array(stamps.lines)
    return Readings(known, name, unit, lines, days * DAY_S + clocks_s, offsets_s, values, air_c, stand_in, notes)


def _collect(
    rows: Rows, width: int, time: int, split: formats.Split, wanted: list[int], notes: list[str]
) -> tuple[_Stamps, list[list[str]]]:
    """Blank rows, remarks and a closing total are passed over. A reading whose time is unreadable is not."""
    stamps, cells = _Stamps(), [list[str]() for _ in wanted]
    targets = list(zip(cells, wanted, strict=True))
    stray = None
    for line, row in rows:
        if len(row) < width:
            row += [""] * (width - len(row))
        if not stamps.add(*split(row), line):
            if is_number(row[wanted[0]]):
                if stray or row[time].strip()[:1].isdigit():
                    raise _unreadable(*stray or (line, split(row)))
                stray = line, split(row)
            continue
        if stray:
            raise _unreadable(*stray)
        if len(row) > width and any(map(str.strip, row[width:])):
            raise InputError(
                f"line {line} has {len(row)} cells under {width} column names. Name every column; "
                "with decimal commas, separate the columns by semicolons."
            )
        for column, index in targets:
            column.append(row[index])
    if stray and not re.search("total|sum", stray[1][0], re.I):
        notes.append(f"Line {stray[0]} has no time and was left out as a total.")
    return stamps, cells


def _unreadable(line: int, stamp: tuple[str, str]) -> InputError:
    text = " ".join(part.strip() for part in stamp).removesuffix(" 0:00")
    return InputError(
        f"line {line}: {text[:60]!r} is not a date and time. Write it as 2024-06-01 13:00, or delete the row."
    )


def _assume_watts(name: str, values: np.ndarray, notes: list[str]) -> str:
    if not re.fullmatch(r"[a-z ]*power", formats.words(name)) or np.nanmax(values) < SURELY_WATTS:
        raise InputError(f"the unit of {name!r} is not clear. Set solar.unit to W, kW, Wh, kWh, W/m2 or Wh/m2.")
    notes.append(f"{name!r} states no unit and reaches {np.nanmax(values):.0f}, so it is taken as W (solar.unit).")
    return "W"


def _check_range(values: np.ndarray, unit: str, lines: array) -> None:
    if unit.endswith("m2"):
        values[values == MISSING_W_M2] = np.nan
    wild = np.flatnonzero((np.abs(values) > MAX_VALUE) | (values > (MAX_W_M2 if unit == "W/m2" else math.inf)))
    if len(wild):
        raise InputError(
            f"line {lines[wild[0]]}: {values[wild[0]]:g} {unit} is more than the sun gives. "
            "Empty that cell, or set solar.unit."
        )


def _air_c(read: Callable[[], np.ndarray], name: str, notes: list[str]) -> np.ndarray | None:
    """A faulty thermometer is no reason to refuse the sun."""
    try:
        air = read()
    except InputError as error:
        notes.append(f"The air temperature was left out: {error}")
        return None
    if re.search(r"(?<![a-z])(f|degf|fahrenheit)\b", formats.words(name)):
        air = (air - 32) / 1.8
    air[(air < -90) | (air > 60)] = np.nan  # beyond the records on Earth: a code for missing
    return air if np.isfinite(air).mean() > 0.5 else None
