"""Rows of numbers from a CSV file, as loggers and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from sunfed import numerals
from sunfed.errors import InputError

DELIMITERS = ";\t, |"  # a comma may be a decimal mark, so the first two win a tie
HEAD_LINES = 100  # that may pass before the first row of numbers
MAX_LINE_CHARS = 1 << 24
FLOAT32_MAX = 3.4e38

_REMARK = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")  # a spreadsheet's errors start alike


def read_rows(file: TextIO, width: int) -> Iterator[tuple[int, list[float] | str]]:
    """Yield each row's line number with its values, or with what is wrong with it. Titles and headers are skipped."""
    delimiter, first = _layout(file, width)
    decimal_comma = delimiter != "," and _has_decimal_commas(file, delimiter, first)
    for number, line in _lines(file, first):
        if cells := _cells(line, delimiter):
            yield number, _values(cells, width, decimal_comma)


def _lines(file: TextIO, first: int = 1) -> Iterator[tuple[int, str]]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1):
        if "\0" in line or len(line) == MAX_LINE_CHARS:
            raise InputError(f"line {number} is not a row of text. Save the table as CSV in UTF-8")
        if number >= first and not _REMARK.match(line):
            yield number, line.rstrip()


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), ())]
    except csv.Error:  # a cell far too long to be a number
        return [line]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _layout(file: TextIO, width: int) -> tuple[str, int]:
    """Return the delimiter, and the line of the first row. That row need not be sound: a typo is no header."""
    nearest = None
    for number, line in islice(_lines(file), HEAD_LINES):
        splits = {delimiter: _cells(line, delimiter) for delimiter in DELIMITERS}
        numbers = {it: sum(bool(numerals.possible_marks(cell)) for cell in cells) for it, cells in splits.items()}
        delimiter = max(numbers, key=lambda it: (numbers[it] == width, numbers[it]))
        cells = splits[delimiter]
        numbered = width > 3 and cells in ([str(at + start) for at in range(width)] for start in (0, 1))  # by pandas
        if 2 * numbers[delimiter] >= max(len(cells), 1) and not numbered:
            if 2 * len(cells) > width:
                return delimiter, number
            nearest = nearest or (delimiter, number)
    if nearest is None:
        raise InputError(f"it holds no row of numbers. Give one sample in each row, as {width} numbers")
    return nearest


def _has_decimal_commas(file: TextIO, delimiter: str, first: int) -> bool:
    doubtful = None
    for number, line in _lines(file, first):
        for cell in _cells(line, delimiter) if "," in line else ():
            if numerals.possible_marks(cell) == ",":
                if numerals.possible_marks(cell, thousands=True) == ",":
                    return True
                doubtful = doubtful or f"line {number} has {cell!r}"
    if doubtful:
        raise InputError(f"{doubtful}, where the comma may mark decimals or thousands. Write 1.234 or 1234")
    return False


def _values(cells: list[str], width: int, decimal_comma: bool) -> list[float] | str:
    if len(cells) != width:
        remedy = "Leave out columns such as time and label" if len(cells) > width else "Fill in the missing ones"
        return f"it has {len(cells)} values, and the model takes {width}. {remedy}"
    values = []
    mark = "," if decimal_comma else "."
    for column, cell in enumerate(cells, 1):
        value = numerals.parse(cell, mark)
        if value is None or abs(value) > FLOAT32_MAX:
            return f"column {column} is {cell[:40]!r}. Write a plain number, such as -1234{mark}5"
        values.append(value)
    return values
