"""Tells the files that sunfed wrote from a user's files of the same name, so that only the former are replaced.

A file is known by how it begins. That needs no list beside it, and so holds for what earlier releases wrote too.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sunfed.errors import InputError

HEAD_BYTES = 1 << 16

PAGE = rb"(?is)<!doctype html>.{0,500}<title>sunfed "
REPORT_FILES = {
    "report.html": PAGE,
    "rounds.csv": rb"round,(day|time),work,accuracy,",
    "nodes.csv": rb"node,learning_j,",
    "classes.csv": rb"class,accuracy,validation",
    "turns.csv": rb"node,(day|time),round,margin_j,",
    "hours.csv": rb"node,(day|time),stored_(j,capacity_j|wh,threshold_wh),",
    "sleeps.csv": rb"node,(day|time),duration_s,reason",
    "inference.csv": rb"node,(day|time),samples,energy_j",
    "counts.csv": rb"node,(day|hour),class,events",
}


def begins_with(path: Path, pattern: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(HEAD_BYTES)))
    except OSError:
        return False


def require_ours(folder: Path, patterns: Mapping[str, bytes]) -> None:
    """Each of these files must be absent, empty as a table without rows is, or begin with its pattern."""
    for name, pattern in patterns.items():
        with writing_to(folder):
            if (path := folder / name).exists() and path.stat().st_size and not begins_with(path, pattern):
                raise not_ours(path)


def not_ours(path: Path) -> InputError:
    return InputError(f"{path} is in the way, and sunfed did not make it. Move it away, or give another --out.")


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Give --out a folder that you can write to.") from error
