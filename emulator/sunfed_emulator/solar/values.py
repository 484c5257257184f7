"""Numbers with either decimal mark. The mark is settled for a whole column, never cell by cell."""

import math
from collections.abc import Sequence

import numpy as np

from sunfed import numerals
from sunfed.errors import InputError

_MISSING = {"", "-", "--", "---", "?", "na", "n/a", "nan", "none", "null", "unavailable", "unknown"}
_MISSING_CODES = (-999, -999.9, -9900, -9999, -9999.9, -99999)


def is_number(text: str) -> bool:
    return bool(numerals.possible_marks(text, thousands=True))


def parse_column(cells: list[str], lines: Sequence[int], delimiter: str, decimal: str | None) -> np.ndarray:
    """Missing values are NaN."""
    decimal = decimal or _decimal_mark(cells, lines, delimiter)
    values = np.empty(len(cells))
    for index, cell in enumerate(cells):
        if (value := _value(cell, decimal)) is None:
            raise InputError(
                f"line {lines[index]}: {cell[:40]!r} is not a number with the decimal mark {decimal!r}. "
                "Correct it, leave the cell empty, or set solar.decimal."
            )
        values[index] = value
    values[np.isin(values, _MISSING_CODES)] = np.nan
    return values


def _value(cell: str, decimal: str) -> float | None:
    try:
        if decimal == "." or "." not in cell:
            return float(cell)  # most cells, and much faster
    except ValueError:
        pass
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _MISSING or text.startswith("#"):  # a spreadsheet's errors start with #
        return math.nan
    return numerals.parse(text, decimal, thousands=True)


def _decimal_mark(cells: list[str], lines: Sequence[int], delimiter: str) -> str:
    doubt = None
    for index, cell in enumerate(cells):
        if ("." in cell or "," in cell) and (marks := numerals.possible_marks(cell, thousands=True)):
            if len(marks) == 1:
                return marks
            if "." in cell and delimiter != ";":  # those who group by points part their columns by semicolons
                return "."
            doubt = index if doubt is None else doubt
    if doubt is not None:
        raise InputError(
            f"line {lines[doubt]}: in {cells[doubt]!r} the mark could separate decimals or thousands. "
            'Set solar.decimal to "." or ",".'
        )
    return "."
