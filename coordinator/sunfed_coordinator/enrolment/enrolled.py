"""The names of the nodes that have access, for `status` and the page: the authority's folder is closed to them."""

from collections.abc import Iterable
from pathlib import Path

from sunfed.storage.blobs import write_atomically

FILE_NAME = "enrolled.names"


def read(fleet_folder: Path) -> list[str]:
    """Empty for a coordinator that `sunfed init` did not set up."""
    try:
        return (fleet_folder / FILE_NAME).read_text(encoding="utf-8", errors="replace").split()
    except OSError:
        return []


def write(fleet_folder: Path, names: Iterable[str]) -> None:
    write_atomically(fleet_folder / FILE_NAME, "".join(f"{name}\n" for name in names).encode())
