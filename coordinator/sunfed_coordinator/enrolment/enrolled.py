"""The names of the nodes that have access, and of those that lost it. The coordinator cannot read the roll itself."""

from collections.abc import Iterable
from pathlib import Path

from sunfed.storage.blobs import write_atomically

FILE_NAME = "enrolled.names"
DENIED_NAME = "denied.names"  # orders lie in the state folder, which a new trial or a restored copy replaces


def read(fleet_folder: Path, file_name: str = FILE_NAME) -> list[str]:
    """Empty for a coordinator that `sunfed init` did not set up."""
    try:
        return (fleet_folder / file_name).read_text(encoding="utf-8", errors="replace").split()
    except OSError:
        return []


def write(fleet_folder: Path, names: Iterable[str], file_name: str = FILE_NAME) -> None:
    write_atomically(fleet_folder / file_name, "".join(f"{name}\n" for name in names).encode())
