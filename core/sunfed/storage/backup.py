"""A second copy of a service's state and of the blobs that it uses. It stands alone, so any one file may be lost."""

import logging
import shutil
from collections.abc import Collection
from typing import Literal

import msgpack

from sunfed.records import Record, digest_of
from sunfed.storage.blobs import Blobs, write_atomically
from sunfed.storage.store import Rows

logger = logging.getLogger(__name__)

FILE_NAME = "state"
DIGEST_CHARS = 64


class Snapshot(Record):
    version: Literal[1] = 1
    rows: Rows
    lost: tuple[str, ...] = ()  # blobs for which going back has been tried


class Backup:
    def __init__(self, blobs: Blobs) -> None:
        self.path, self._blobs = blobs.backups / FILE_NAME, blobs

    def load(self) -> Snapshot | None:
        try:
            data = self.path.read_bytes()
            if digest_of(data[DIGEST_CHARS:]).encode() == data[:DIGEST_CHARS]:
                return Snapshot.model_validate(msgpack.unpackb(data[DIGEST_CHARS:]))
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            pass
        logger.warning("%s is damaged or of another version, and will be written again", self.path)
        return None

    def save(self, snapshot: Snapshot) -> None:
        data = snapshot.pack()
        write_atomically(self.path, digest_of(data).encode() + data)

    def lacking(self, in_use: Collection[str]) -> dict[str, int]:
        """The sizes of the blobs that have no copy yet. One that is in use need not have been fetched."""
        new = (self._blobs.folder / digest for digest in in_use if not (self._blobs.backups / digest).exists())
        return {path.name: path.stat().st_size for path in new if path.exists()}

    def copy(self, digest: str) -> None:
        """Raises FileNotFoundError if the blob is damaged."""
        write_atomically(self._blobs.backups / digest, self._blobs.read(digest))

    def sweep(self, in_use: Collection[str]) -> None:
        Blobs(self._blobs.backups).sweep({FILE_NAME, *in_use})

    def bring_back(self) -> None:
        """Put back the blobs that were swept since."""
        for path in self._blobs.backups.iterdir():
            if len(path.name) == DIGEST_CHARS and not (self._blobs.folder / path.name).exists():
                shutil.copyfile(path, self._blobs.folder / path.name)  # if this is cut short, a read mends it
