"""Finds the table in a file, whether it is delimited text, JSON or a format with fixed columns."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from sunfed import numerals
from sunfed.errors import InputError
from sunfed_emulator.solar.stamps import parse_date, split_serial, split_stamp
from sunfed_emulator.solar.values import is_number

HEAD_LINES = 300  # the table must begin within these
MAX_JSON_CHARACTERS = 100_000_000  # JSON is held in memory whole, at about ten times its size
_DELIMITERS = ",;\t|"
_UNIT_CELL = re.compile(r"[\[(]?(k?wh?|wh?/m.*|°F)[\])]?", re.I)
_JSON_START = re.compile(r'^ *(\[\s*)?\{\s*["}]', re.M)
_TMY2_SITE = re.compile(r'"? *\d{5} .* (-?\d+) [NS] +\d+ +\d+ [EW] +\d+ +\d+ +-?\d+\W*')
_SURFRAD_SITE = re.compile(r"\Wm\W+version\W+\d", re.I)
_FIXED_HEADER = ["Year", "Month", "Day", "Hour", "Minute", "GHI (W/m2)", "air_c"]

Rows = Iterator[tuple[int, list[str]]]  # each with its line's number, or its place in a JSON list


class Sheet(NamedTuple):
    header: list[str]
    rows: Rows
    above: list[list[str]]  # what the file says before its table
    delimiter: str = ","
    kind: str = "CSV"

    def fact(self, label: str) -> float | None:
        """The number that stands after, beside or under a label above the table."""
        for row, below in zip(self.above, [*self.above[1:], []], strict=False):
            for index, cell in enumerate(row):
                if re.match(label, cell.strip(), re.I):
                    for text in (cell.partition(":")[2], *row[index + 1 : index + 2], *below[index : index + 1]):
                        if marks := numerals.possible_marks(text.strip()):
                            return numerals.parse(text.strip(), marks[0])
        return None


def find_sheet(file: TextIO) -> Sheet:
    head = list(islice(iter(lambda: file.readline(100_000), ""), HEAD_LINES))
    if any("\0" in line for line in head):
        raise InputError('this is not UTF-8 text. Unpack it, or save it from the spreadsheet as "CSV UTF-8".')
    if start := _JSON_START.search(text := "".join(head)):
        title = "\n" * text.count("\n", 0, start.start())  # blanked, so that lines keep their numbers
        return _json(title + text[start.start() :] + file.read(MAX_JSON_CHARACTERS))
    lines = chain(head, file)
    for count, line in enumerate(head, 1):
        if site := _TMY2_SITE.fullmatch(line):
            return Sheet(_FIXED_HEADER, _tmy2(lines, count), [["Time Zone", site[1]]], kind="TMY2")
        if _SURFRAD_SITE.search(line):
            west = re.findall(r"\d+(?:[.,]\d+)?", line)[1:2]  # written with either sign; all stations are in the west
            return Sheet(_FIXED_HEADER, _surfrad(lines, count), [["Longitude", f"-{''.join(west)}"]], kind="SURFRAD")
        if match := re.match(r'"?DATA PERIODS"? *(.)', line, re.I):
            above = [_cells(line, match[1]) for line in head[:count]]
            site_rows = [["Time Zone", *row[8:9]] for row in above if row and row[0].upper() == "LOCATION"]
            return Sheet(_FIXED_HEADER, _epw(_rows(lines, count, match[1])), site_rows + above, kind="EPW")
    return _delimited(head, lines)


def is_stamp(cell: str) -> bool:
    return parse_date(split_stamp(cell)[0]) is not None


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _rows(lines: Iterable[str], skip: int, delimiter: str) -> Rows:
    reader = csv.reader(islice(lines, skip, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    done = 0
    try:
        for row in reader:
            done = reader.line_num
            yield skip + done, row
    except csv.Error as error:
        raise InputError(f"line {skip + done + 1}: {error}. Check the quotation marks in that line.") from error


def _is_data(row: list[str]) -> bool:
    timed = any(is_stamp(cell) or split_serial(cell)[1] for cell in row[:12])
    return len(row) > 1 and (timed or sum(map(is_number, row[:12])) >= 4)


def _delimited(head: list[str], lines: Iterable[str]) -> Sheet:
    """The header is the row of words that most rows of data follow."""
    votes: Counter[tuple[str, int]] = Counter()
    tables = {delimiter: [_cells(line, delimiter) for line in head] for delimiter in _DELIMITERS}
    for delimiter, table in tables.items():
        latest = None
        for row in (row for row in table if len(row) > 1 and any(row)):
            if not _is_data(row):
                if not any(map(is_number, row)) and (sum(map(bool, row)) > 1 or not row[0]):
                    latest = table.index(row)  # joined exports repeat their header
            elif latest is not None:
                votes[delimiter, latest] += 1
    if not votes:
        raise InputError(
            "no table was found. It needs a header row, then rows with a date and time and a value, "
            "such as time,solar_w and 2024-06-01 12:00,41.5."
        )
    (delimiter, index), _ = votes.most_common(1)[0]
    header, above = tables[delimiter][index], [row for row in tables[delimiter][:index] if any(row)]
    if above and len(above[-1]) == len(header) and ("-" in header or any(map(_UNIT_CELL.fullmatch, header))):
        units = [cell if _UNIT_CELL.fullmatch(cell) else "" for cell in header]  # this row is under the names
        header = [f"{name} {unit}".strip() for name, unit in zip(above.pop(), units, strict=True)]
    while not header[-1]:
        header.pop()
    return Sheet(header, _rows(lines, index + 1, delimiter), above, delimiter)


def _tmy2(lines: Iterable[str], skip: int) -> Rows:
    """Positions are those of NREL's TMY2 manual. The air is in tenths of a degree."""
    for number, line in enumerate(islice(lines, skip, None), skip + 1):
        if text := line.strip(' \t\n",;'):
            yield number, [f"19{text[:2]}", text[2:4], text[4:6], text[6:8], "0", text[16:20], f"{text[66:70]}e-1"]


def _surfrad(lines: Iterable[str], skip: int) -> Rows:
    """Each value is followed by a flag, which is 1 if the value failed its checks."""
    for number, line in enumerate(islice(lines, skip, None), skip + 1):
        cells = line.replace(";", " ").replace(",", ".").split() + [""] * 40
        yield number, [cells[0], *cells[2:6], "" if cells[9] == "1" else cells[8], cells[38]]


def _epw(rows: Rows) -> Rows:
    """Hour 1 with minute 0 or 60 ends at 01:00; with minute 15 it ends at 00:15."""
    for number, row in rows:
        cells = [cell.strip() for cell in row[:14]] + [""] * 14
        hour, minute = cells[3:5]
        if hour.isdecimal() and minute.isdecimal() and int(minute):
            hour = str(int(hour) - 1)
        yield number, [*cells[:3], hour, minute, cells[13].replace(",", "."), cells[6].replace(",", ".")]


def _json(text: str) -> Sheet:
    if len(text) > MAX_JSON_CHARACTERS:
        raise InputError(f"JSON is read up to {MAX_JSON_CHARACTERS // 10**6} MB. Export fewer days, or export CSV.")
    facts: list[list[str]] = []
    try:
        records = max(_tables(json.loads(text), facts), key=len, default=[])
    except (ValueError, RecursionError) as error:
        raise InputError(f"{error}. Correct the JSON there, or export it again.") from error
    if not records:
        raise InputError("this JSON holds no list of readings. Export one with a time and a value in each entry.")
    header = list(dict.fromkeys(key for record in records[:HEAD_LINES] for key in record))
    rows = ([str(record.get(key)) for key in header] for record in records)
    return Sheet(header, enumerate(rows, 1), facts, kind="JSON")


def _tables(node: Any, facts: list[list[str]]) -> Iterator[list[dict[str, Any]]]:
    """Yield each list of records and each set of columns, and collect the single values in `facts`."""
    if isinstance(node, list) and all(isinstance(record, dict) for record in node):
        yield node
        if len(node) == 1:  # one meter, with its readings inside
            yield from _tables(node[0], facts)
    elif isinstance(node, dict):
        if len(node) > 1 and all(isinstance(value, list) for value in node.values()):
            yield [dict(zip(node, values, strict=False)) for values in zip(*node.values(), strict=False)]
        for key, value in node.items():
            if isinstance(value, dict | list):
                yield from _tables(value, facts)
            else:
                facts.append([key, str(value)])
