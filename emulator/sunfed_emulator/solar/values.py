"""Numbers with either decimal mark. The mark is settled for a whole column, never cell by cell."""

import math
import re
from collections.abc import Sequence

import numpy as np

from sunfed.errors import InputError

_MISSING = {"", "-", "--", "---", "?", "na", "n/a", "nan", "none", "null", "unavailable", "unknown"}
_MISSING_CODES = (-999, -999.9, -9900, -9999, -9999.9, -99999)
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.I)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([^\d{mark}]\d*)?") for mark in ".,"}
_PLAIN = str.maketrans("\u2212", "-", " '\u00a0\u202f\t")


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.translate(_PLAIN)))


def parse_column(cells: list[str], lines: Sequence[int], delimiter: str, decimal: str | None) -> np.ndarray:
    """Missing values are NaN."""
    decimal = decimal or _decimal_mark(cells, lines, delimiter)
    values = np.empty(len(cells))
    for index, cell in enumerate(cells):
        try:
            values[index] = float(cell) if decimal == "." and cell else _spelled(cell, decimal)
        except ValueError:
            try:
                values[index] = _spelled(cell, decimal)
            except ValueError as error:
                raise InputError(
                    f"line {lines[index]}: {cell[:40]!r} is not a number with the decimal mark {decimal!r}. "
                    "Correct it, leave the cell empty, or set solar.decimal."
                ) from error
    values[np.isin(values, _MISSING_CODES)] = np.nan
    return values


def _spelled(cell: str, decimal: str) -> float:
    text, grouping = cell.translate(_PLAIN), "," if decimal == "." else "."
    if text.lower() in _MISSING or text.startswith("#"):  # a spreadsheet's errors start with #
        return math.nan
    if grouping in text and not _GROUPED[grouping].fullmatch(text):
        raise ValueError(text)
    return float(text.replace(grouping, "").replace(",", "."))


def _decimal_mark(cells: list[str], lines: Sequence[int], delimiter: str) -> str:
    doubt = None
    for index, cell in enumerate(cells):
        if ("." in cell or "," in cell) and is_number(cell):
            text = cell.translate(_PLAIN)
            last = max(".,", key=text.rfind)
            if text.count(last) > 1:
                return "," if last == "." else "."
            if not _GROUPED[last].fullmatch(text) or (last == "." and delimiter != ";"):
                return last
            doubt = index if doubt is None else doubt
    if doubt is not None:
        raise InputError(
            f"line {lines[doubt]}: in {cells[doubt]!r} the mark could separate decimals or thousands. "
            'Set solar.decimal to "." or ",".'
        )
    return "."
