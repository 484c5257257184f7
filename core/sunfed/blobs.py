"""Content-addressed files, written so that a power cut leaves either the whole file or none."""

import os
from collections.abc import Container
from pathlib import Path

from sunfed.records import Blob, digest_of


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    if os.name == "posix":  # the new name must reach the disk before the database refers to it
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def put(self, data: bytes) -> Blob:
        digest = digest_of(data)
        self._write(digest, data)
        return Blob(digest=digest, size_bytes=len(data))

    def read(self, digest: str, offset: int = 0, size: int | None = None) -> bytes:
        """Raises FileNotFoundError if there is no such blob."""
        with (self.folder / digest).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def sweep(self, in_use: Container[str]) -> None:
        """Delete the rest. Call it only when the state that uses `in_use` is committed and no job is running."""
        for path in self.folder.iterdir():
            if path.name not in in_use:
                path.unlink()

    def _write(self, digest: str, data: bytes) -> None:
        write_atomically(self.folder / digest, data)
