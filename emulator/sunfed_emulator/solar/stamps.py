"""Dates and times as loggers and spreadsheets spell them. A file has few distinct ones, so each is parsed once."""

import re
from datetime import date, datetime, timedelta, timezone
from itertools import pairwise

from sunfed.errors import InputError
from sunfed.units import DAY_S, HOUR_S
from sunfed_emulator.solar.sun import YEAR_DAYS

EPOCH = date(1970, 1, 1)
TYPICAL_YEAR = 2001  # labels the days of a file that has no year of its own
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = re.compile(rf"(?<![a-z])({'|'.join(_MONTHS)})[a-z]*", re.I)
_NUMERIC_DATE = re.compile(r"(\d{4}|\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d?)\.?|((?:19|20)\d\d)(\d\d)(\d\d)")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* ", re.I)
_CLOCK = re.compile(
    r"(\d\d?)[:.]?(\d\d)(?:[:.]?(\d\d(?:[.,]\d+)?))? *(?:([ap])\.?m\.?)? *([a-z]{1,5})? *(?:([-+])(\d\d?):?(\d\d)?)?",
    re.I,
)
_WITHOUT_COLON = re.compile(r"(\d{8})[T _]?(\d{4}.*)|(\S+)[T ]+(\d\d?\.\d\d.*)")

Fields = tuple[int, int, int, str]  # a date's three numbers, and their order: "ymd", or the separator if unknown


def split_stamp(text: str) -> tuple[str, str]:
    """Cut a stamp into its date and its time of day. Spreadsheets drop the time at midnight."""
    colon = text.find(":")
    if colon == 8 and text[:8].isdigit():  # PVGIS
        return text[:8], text[9:]
    if colon > 1:
        cut = colon - 1 - text[colon - 2].isdigit()
        return text[:cut], text[cut:]
    match = _WITHOUT_COLON.fullmatch(text.strip())
    return (match[1] or match[3], match[2] or match[4]) if match else (text, "0:00")


def split_serial(text: str) -> tuple[str, str]:
    """The same for Unix seconds or milliseconds, and for a spreadsheet's count of days."""
    if not re.fullmatch(r" *(\d{5}|\d{9,10}|\d{12,13})([.,]\d*)? *", text):
        return text, ""
    number = float(text.replace(",", "."))
    if number < 1e5:
        return split_stamp(str(_SPREADSHEET_EPOCH + timedelta(seconds=round(number * DAY_S))))
    return split_stamp(str(datetime.fromtimestamp(round(number / 1000 if number > 1e10 else number), timezone.utc)))


def parse_clock(text: str) -> tuple[float, float | None] | None:
    """Return the seconds after midnight and the UTC offset in seconds, or None if this is no time of day."""
    if not (match := _CLOCK.fullmatch(text.strip().replace("\u202f", " "))):
        return None
    hours, minutes, seconds, half, zone, sign, zone_hours, zone_minutes = match.groups()
    hour = int(hours) % 12 + (12 if half in "pP" else 0) if half else int(hours)
    clock_s = hour * HOUR_S + int(minutes) * 60 + float((seconds or "0").replace(",", "."))
    if clock_s > DAY_S or int(minutes) > 60 or int(zone_hours or 0) > 14:
        return None
    if sign:
        return clock_s, int(f"{sign}1") * (int(zone_hours) * HOUR_S + int(zone_minutes or 0) * 60)
    return clock_s, 0.0 if (zone or "").upper() in ("Z", "UTC", "GMT") else None


def parse_date(text: str) -> Fields | None:
    text = _WEEKDAY.sub("", text.strip().rstrip(" ,_Tt"))
    if match := _NUMERIC_DATE.fullmatch(text):
        if match[5]:
            return int(match[5]), int(match[6]), int(match[7]), "ymd"
        return int(match[1]), int(match[3]), int(match[4]), "ymd" if len(match[1]) == 4 else match[2]
    month = _MONTH.search(text)
    numbers = month and re.fullmatch(r"\W*(\d{1,4})(?:st|nd|rd|th)?(?:\W+(\d{1,4}))?\W*", _MONTH.sub(" ", text))
    if not month or not numbers:
        return None
    day, year = int(numbers[1]), int(numbers[2] or TYPICAL_YEAR)
    day, year = (year, day) if day > 31 else (day, year)
    return year, _MONTHS.index(month[1].lower()) + 1, day, "ymd"


def resolve_dates(seen: list[tuple[Fields, str, int]], day_first: bool | None) -> list[date]:
    """Settle the order of day and month for a whole file, given each distinct date with its text and line."""
    orders = ("dmy", "mdy") if day_first is None else ("dmy" if day_first else "mdy",)
    firsts = [fields[0] for fields, _, _ in seen]
    if len(set(firsts)) < len({fields[2] for fields, _, _ in seen}) <= 31 and _counts_days(seen):
        orders = ("ymd",)
    tried = [[_date(fields, order) for fields, _, _ in seen] for order in orders]
    valid = [[day for day in days if day] for days in tried if all(days)]
    if not valid:
        _, text, line = seen[max(days.index(None) for days in tried)]
        order = "" if day_first is None else f" with solar.day_first = {str(day_first).lower()}"
        raise InputError(f"line {line}: {text.strip(' T')!r} is not a date{order}. Correct it.")
    for (fields, text, line), one, other in zip(seen, valid[0], valid[-1], strict=True):
        if one != other and fields[3] != ".":  # only those who put the day first write dots
            raise InputError(
                f"line {line}: {text.strip(' T')!r} could be {one:%d %B} or {other:%d %B}. "
                "Set solar.day_first to true or false."
            )
    return valid[0]


def _counts_days(seen: list[tuple[Fields, str, int]]) -> bool:
    """Whether the last number is the one that changes daily, as in 24-05-17."""
    changes = [one[0][2] != other[0][2] for one, other in pairwise(seen)]
    return sum(changes) > len(changes) / 2


def _date(fields: Fields, order: str) -> date | None:
    named = dict(zip("ymd" if fields[3] == "ymd" else order, fields[:3], strict=True))
    year = named["y"] + (0 if named["y"] >= 100 else 1900 if named["y"] >= 60 else 2000)
    try:
        return date(year, named["m"], named["d"]) if 1900 <= year <= 2200 else None
    except ValueError:
        return None


def typical_days(dates: list[date]) -> list[int] | None:
    """Count days within one stand-in year if the months come from different years, or 29 February was left out."""
    counted, year = [], TYPICAL_YEAR
    for before, day in pairwise([dates[0], *dates]):
        year += day.month < before.month
        counted.append((date(year, day.month, 1) - EPOCH).days + day.day - 1)
        if counted[-1] - counted[0] > YEAR_DAYS:
            return None
    # Where the year changes, the calendar goes on by a day at most, while the real dates leap.
    leaps = [
        abs((other - one).days)
        for (one, i), (other, j) in pairwise(zip(dates, counted, strict=True))
        if 0 <= j - i <= 1
    ]
    no_leap_day = len(dates) == YEAR_DAYS and 2 in leaps and all((day.month, day.day) != (2, 29) for day in dates)
    return counted if max(leaps, default=0) > 300 or no_leap_day else None
