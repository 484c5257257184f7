"""Keeps partly received blobs on disk, so that a download goes on where a power cut left it."""

import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from sunfed.storage.blobs import Blobs, holds, move_durably
from sunfed.units import DAY_S

ABANDONED_AFTER_S = 30 * DAY_S


class DiskInbox:
    def __init__(self, folder: Path, blobs: Blobs) -> None:
        self._folder = folder
        self._blobs = blobs
        self._parts: dict[str, set[str]] = defaultdict(set)  # digests, by peer
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            digest, _, peer = path.name.partition(".")
            if time.time() - path.stat().st_mtime > ABANDONED_AFTER_S:
                path.unlink()
            else:
                self._parts[peer].add(digest)

    def size_bytes(self, peer: str, digest: str) -> int:
        path = self._path(peer, digest)
        return path.stat().st_size if path.exists() else 0

    def append(self, peer: str, digest: str, data: bytes) -> None:
        self._parts[peer].add(digest)
        # Not synced: the hash at the end catches whatever a power cut tore.
        with self._path(peer, digest).open("ab") as file:
            file.write(data)

    def finish(self, peer: str, digest: str) -> bool:
        """The part itself becomes the blob, so each byte is written once."""
        path = self._path(peer, digest)
        if intact := holds(path, digest):
            move_durably(path, self._blobs.folder / digest)
        self._forget(peer, digest)
        return intact

    def keep_only(self, peer: str, digests: Collection[str]) -> None:
        for digest in self._parts[peer].difference(digests):
            self._forget(peer, digest)

    def _forget(self, peer: str, digest: str) -> None:
        self._parts[peer].discard(digest)
        with suppress(OSError):
            self._path(peer, digest).unlink()

    def _path(self, peer: str, digest: str) -> Path:
        return self._folder / f"{digest}.{peer}"
