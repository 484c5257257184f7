"""Numbers as loggers and spreadsheets write them, with a point or a comma as the decimal mark."""

import re

MARKS = ".,"
_PLAIN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.I)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([^\d{mark}]\d*)?") for mark in MARKS}
_NO_SPACES = str.maketrans("", "", " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\t")


def parse(text: str, decimal: str, thousands: bool = False) -> float | None:
    """None if it is no number. With `thousands`, digits may be grouped by spaces, apostrophes or the other mark."""
    text, other = text.replace("\N{MINUS SIGN}", "-"), "," if decimal == "." else "."
    if thousands:
        text = text.translate(_NO_SPACES)
        if _GROUPED[other].fullmatch(text):
            text = text.replace(other, "")
    return float(text.replace(",", ".")) if other not in text and _PLAIN.fullmatch(text) else None


def possible_marks(text: str, thousands: bool = False) -> str:
    """Return the decimal marks with which it is a number. With `thousands`, 1,234 has both."""
    return "".join(mark for mark in MARKS if parse(text, mark, thousands) is not None)
