"""What a table's columns mean: from each publisher's conventions, or from the names in a logger's header."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize

from sunfed.errors import InputError
from sunfed_emulator.solar.settings import ReaderSettings
from sunfed_emulator.solar.sheet import Sheet, is_stamp
from sunfed_emulator.solar.stamps import TYPICAL_YEAR, parse_clock, split_serial, split_stamp

_UNITS = {
    "Wh/m2": r"wh ?(/ ?|per )?m(?![a-z])",
    "W/m2": r"w ?(/ ?|per )?m(?![a-z])",
    "kWh": r"(kwh|kilowatt ?hours?)\b(?! ?/)",
    "Wh": r"(wh|watt ?hours?)\b(?! ?/)",
    "kW": r"(kw|kilowatts?)\b(?! ?/)",
    "W": r"(w|watts?)\b(?! ?/)",
}
_SOLAR = r"solar|pv|panel|produc|yield|generat|irrad|radiation|\bghi\b|\bpoa\b"
_OTHER = r"load|consum|batt|grid|export|import|volt|current|temp|clear ?sky|diffuse|direct|beam|\bd[nh]i\b"
_AIR = r"air c$|temp air|air temp|ambient|dry.?bulb|t2m$|temperature 2m"
_TIME = r"time|date|stamp|epoch|unix|^ts$"

Split = Callable[[list[str]], tuple[str, str]]  # from a row to its date and its time of day


class Format(NamedTuple):
    name: str
    columns: tuple[int, ...] = ()  # summed
    stamp: str | None = None
    stamps_offset_h: float | None = None  # of the zone that the stamps are in
    site_offset_h: float | None = None
    shift_h: float = 0.0  # from the stamp to the moment of the sample
    rated_w: float | None = None  # of the panel whose output the file holds
    air: str = _AIR


def words(name: str) -> str:
    return re.sub(r"[\s_]+", " ", normalize("NFKC", name).lower()).strip()


def recognise(sheet: Sheet) -> Format:
    names = [words(name) for name in sheet.header]

    def find(*patterns: str) -> tuple[int, ...]:
        """The columns that match the first pattern to match any."""
        found = (tuple(i for i, name in enumerate(names) if re.fullmatch(pattern, name)) for pattern in patterns)
        return next(filter(None, found), ())

    zone_h, longitude = sheet.fact("time zone"), sheet.fact("longitude")
    solar_h = None if longitude is None else round(longitude / 15)
    shift_h, ghi = sheet.fact("irradiance.time.offset"), find(r"ghi( ?\(.*)?")
    if sheet.kind == "EPW" and shift_h is not None:  # PVGIS names the local zone but writes UTC rows
        return Format("EPW from PVGIS", ghi, "middle", 0, zone_h, shift_h)
    if sheet.kind in ("EPW", "TMY2"):
        return Format(sheet.kind, ghi, "end", zone_h, zone_h)
    if sheet.kind == "SURFRAD":
        return Format(sheet.kind, ghi, "end", 0, solar_h)
    if ghi and find("ghi source"):
        zones = [["time zone", *row[3:4]] for row in sheet.above if row[0].isdecimal()]
        zone_h = sheet._replace(above=zones).fact("time zone")
        return Format("TMY3", ghi, "end", zone_h, zone_h)
    if ghi and find("hour") and zone_h is not None:
        local_h = sheet.fact("local time zone")
        stamp = "middle" if find("minute") else "start"
        return Format("NSRDB", ghi, stamp, zone_h, zone_h if local_h is None else local_h, air=r"temperature$|tdry$")
    if pvgis := find(r"g\([hi]\)", r"g[bdr]\(i\)"):
        rated_kw = sheet.fact("nominal power|peak_power") if find("p") else None
        rated_w = rated_kw and rated_kw * 1000
        return Format(f"PVGIS {sheet.kind}", find("p") or pvgis, "middle", 0, solar_h, shift_h or 0, rated_w)
    if (output := find(r"ac system output.*")) and find("hour"):
        rated_kw = sheet.fact("dc system size")
        return Format("PVWatts", output, "start", rated_w=rated_kw and rated_kw * 1000)
    if light := find(r"global tilted irradiance.*", r"shortwave radiation.*")[:1]:
        offset_s = sheet.fact("utc_offset_seconds")
        zone_h = None if offset_s is None else offset_s / 3600
        stamp = "middle" if "instant" in names[light[0]] else "end"
        return Format(f"Open-Meteo {sheet.kind}", light, stamp, zone_h, solar_h if zone_h == 0 else None)
    return Format(f"logger {sheet.kind}")


def column_named(sheet: Sheet, name: str, setting: str) -> int:
    names = [words(other) for other in sheet.header]
    if words(name) not in names:
        raise InputError(f"there is no column {name!r}. Set solar.{setting} to one of: {_listed(sheet.header)}.")
    return names.index(words(name))


def value_column(sheet: Sheet, times: tuple[int, ...]) -> int:
    """Pick the one column of a logger's table that holds the sun."""
    others = {index: words(name) for index, name in enumerate(sheet.header) if index not in times}
    possible = {index: name for index, name in others.items() if name and not re.search(_OTHER, name)}
    measures = {i: name for i, name in possible.items() if unit_in(name) or re.search("power|energy|^value$", name)}
    tiers = (
        [index for index, name in possible.items() if name == "solar w" or re.match(r"ghi\b", name)],
        [index for index, name in measures.items() if re.search(_SOLAR, name)],
        list(measures),
        [index for index, name in possible.items() if re.search(_SOLAR, name)],
        list(possible),
    )
    best = next(filter(None, tiers), [])
    if len(best) != 1:
        choices = _listed([sheet.header[index] for index in best or others])
        raise InputError(f"it is not clear which column holds the sun. Set solar.column to one of: {choices}.")
    return best[0]


def air_column(sheet: Sheet, known: Format) -> int | None:
    return next((index for index, name in enumerate(sheet.header) if re.match(known.air, words(name))), None)


def unit_in(name: str) -> str | None:
    for unit, pattern in _UNITS.items():
        if re.search(rf"(?<![a-z]){pattern}", words(name)):
            return unit
    if re.search(r"/|\bper\b", words(name)):  # some other unit, such as kW/m2
        return None
    bare = re.fullmatch(
        r"g[bdr]?\([hi]\)|ghi|poa( global)?|(shortwave radiation|global tilted irradiance)[a-z ]*", words(name)
    )
    return "W/m2" if bare else None


def unit_of(sheet: Sheet, known: Format, column: int) -> str | None:
    name = sheet.header[column]
    if known.name.startswith("PVGIS") and words(name) == "p":
        return "W"
    stated = (row[1] for row in sheet.above if len(row) > 1 and re.fullmatch("units?:?", words(row[0])))
    return unit_in(name) or (None if "/" in name else unit_in(next(stated, "")))


def plane_of(name: str) -> str:
    if re.search(r"\(i\)|poa|plane|tilt", words(name)):
        return "plane of array"
    return "GHI" if re.search(r"\(h\)|ghi|global horizontal|shortwave", words(name)) else ""


def time_columns(sheet: Sheet, sample: list[list[str]], settings: ReaderSettings) -> tuple[tuple[int, ...], Split]:
    """Find the time by what the first rows hold, so that its column may be named in any language."""
    names = [words(name) for name in sheet.header]

    def holding(test: Callable[[str], object]) -> list[int]:
        counts = [sum(bool(test(row[i])) for row in sample if i < len(row)) for i in range(len(names))]
        return [index for index, count in enumerate(counts) if 2 * count > len(sample)]

    parts = tuple(names.index(part) for part in ("year", "month", "day", "hour", "minute") if part in names)
    if {"month", "day", "hour"} <= set(names) and settings.time_column is None:
        return parts, _from_parts(parts, "year" in names)
    stamps = holding(is_stamp)
    serials = [index for index in holding(lambda cell: split_serial(cell)[1]) if re.search(_TIME, names[index])]
    timed = [index for index in holding(lambda cell: ":" in cell) if index in stamps]
    chosen = [column_named(sheet, settings.time_column, "time_column")] if settings.time_column else []
    if not (found := chosen + timed + stamps + serials):
        raise InputError(f"no column holds dates and times. Set solar.time_column to one of: {_listed(sheet.header)}.")
    day, clocks = found[0], holding(lambda cell: ":" in cell and parse_clock(cell))
    used = tuple(dict.fromkeys(found + clocks))
    if day in serials and day not in stamps:
        return used, lambda row: split_serial(row[day])
    if clocks and day not in timed:
        return used, lambda row: (row[day], row[clocks[0]])
    if "hour" in names and day not in timed:
        hour = names.index("hour")
        return (*used, hour), lambda row: (row[day], f"{_whole(row[hour])}:00")
    return used, lambda row: split_stamp(row[day])


def _from_parts(columns: tuple[int, ...], has_year: bool) -> Split:
    def split(row: list[str]) -> tuple[str, str]:
        cells = [_whole(row[index]) for index in columns]
        year, month, day, hour, *minute = cells if has_year else [str(TYPICAL_YEAR), *cells]
        return f"{year}-{month}-{day}", f"{hour}:{''.join(minute):0>2}"

    return split


@lru_cache(maxsize=1024)
def _whole(cell: str) -> str:
    """A spreadsheet may save the hour 12 as 12.0."""
    try:
        return f"{float(cell.replace(',', '.')):g}"
    except ValueError:
        return cell


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:30]) or "(there is no other column)"
