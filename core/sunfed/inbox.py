"""Keeps partly received blobs on disk, so that a download goes on where a power cut left it."""

import time
from collections.abc import Collection
from pathlib import Path

from sunfed.blobs import Blobs
from sunfed.records import digest_of
from sunfed.units import DAY_S

ABANDONED_AFTER_S = 30 * DAY_S


class DiskInbox:
    def __init__(self, folder: Path, blobs: Blobs) -> None:
        self._folder = folder
        self._blobs = blobs
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            if time.time() - path.stat().st_mtime > ABANDONED_AFTER_S:
                path.unlink()

    def size_bytes(self, peer: str, digest: str) -> int:
        path = self._path(peer, digest)
        return path.stat().st_size if path.exists() else 0

    def append(self, peer: str, digest: str, data: bytes) -> None:
        # Not synced: the hash at the end catches whatever a power cut tore.
        with self._path(peer, digest).open("ab") as file:
            file.write(data)

    def finish(self, peer: str, digest: str) -> bool:
        data = self._path(peer, digest).read_bytes()
        if intact := digest_of(data) == digest:
            self._blobs.put(data)
        self._path(peer, digest).unlink()
        return intact

    def keep_only(self, peer: str, digests: Collection[str]) -> None:
        for path in self._folder.iterdir():
            digest, _, sender = path.name.partition(".")
            if sender == peer and digest not in digests:
                path.unlink()

    def _path(self, peer: str, digest: str) -> Path:
        return self._folder / f"{digest}.{peer}"
