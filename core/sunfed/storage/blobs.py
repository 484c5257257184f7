"""Content-addressed files, written so that a power cut leaves either the whole file or none."""

import hashlib
import logging
import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from sunfed.errors import MissingBlob
from sunfed.records import Blob, digest_of

logger = logging.getLogger(__name__)

DRAFTS = ".*.[0-9]*"  # what a power cut leaves of `write_atomically`


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        move_durably(draft, path)
    except OSError:
        with suppress(OSError):
            draft.unlink()  # or it would hold the last of a full disk
        raise


def move_durably(source: Path, path: Path) -> None:
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    source.replace(path)
    if os.name == "posix":  # the new name must reach the disk before the database refers to it
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def holds(path: Path, digest: str) -> bool:
    """Whether the file can be read, and has this digest."""
    hasher = hashlib.sha256()
    with suppress(OSError), path.open("rb") as file:
        while block := file.read(1 << 18):
            hasher.update(block)
    return hasher.hexdigest() == digest


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.backups = folder.with_name("spare")  # where a service keeps second copies
        folder.mkdir(parents=True, exist_ok=True)

    def put(self, data: bytes) -> Blob:
        digest = digest_of(data)
        self._write(digest, data)
        return Blob(digest=digest, size_bytes=len(data))

    def read(self, digest: str, offset: int = 0, size: int | None = None) -> bytes:
        """Raises FileNotFoundError if there is no such blob. A whole one is checked, and mended if it can be."""
        if size is None:
            return (_intact(self.folder / digest) or self._mend(digest))[offset:]
        with (self.folder / digest).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def check(self, digest: str) -> None:
        """Do as a whole `read` does, without holding the blob in memory."""
        if not holds(self.folder / digest, digest):
            self._mend(digest)

    def sweep(self, in_use: Container[str]) -> None:
        """Delete the rest. Call it only when the state that uses `in_use` is committed and no job is running."""
        for path in self.folder.iterdir():
            if path.name not in in_use:
                path.unlink()

    def _write(self, digest: str, data: bytes) -> None:
        if not holds(self.folder / digest, digest):
            write_atomically(self.folder / digest, data)

    def _mend(self, digest: str) -> bytes:
        if not (data := _intact(self.backups / digest)):
            raise MissingBlob(digest, self.folder)
        logger.warning("%s was missing or damaged, so its backup is used", self.folder / digest)
        with suppress(OSError):
            write_atomically(self.folder / digest, data)
        return data


def _intact(path: Path) -> bytes | None:
    with suppress(OSError):
        if digest_of(data := path.read_bytes()) == path.name:
            return data
    return None
