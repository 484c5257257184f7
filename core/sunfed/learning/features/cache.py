"""Features on disk, by generation and sample key, within a size limit. Losing any of it costs only time."""

import logging
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sunfed.data.sample_index import find
from sunfed.storage.blobs import write_atomically

logger = logging.getLogger(__name__)

# A segment file is its header, its keys, a CRC-32 for each row, and its features as float16. A checksum for each row
# lets a reader check what it reads, and no more. Release 0.2.0 wrote none.
HEADER, UNCHECKED_HEADER = b"SFF2", b"SFF1"
KEY_BYTES = 8
CHECKSUM_BYTES = {HEADER: 4, UNCHECKED_HEADER: 0}
_WIDE = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class DamagedSegment(Exception):
    """The cache has dropped a segment, and so holds fewer keys than it said."""


class _Segment(NamedTuple):
    keys: np.ndarray
    checksums: np.ndarray | None
    features_offset: int


class FeatureCache:
    def __init__(self, root: Path, generation: str, width: int, limit_bytes: float) -> None:
        self._root, self._folder = root, root / generation
        self._width, self._limit_bytes = width, limit_bytes
        self._segments: dict[Path, _Segment] = {}
        for path in sorted(self._folder.glob("*")):
            self._open(path)

    def has(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self._keys())

    def read(self, keys: np.ndarray) -> np.ndarray:
        """Raises DamagedSegment, after which the caller should ask again what the cache has."""
        features, places, start = np.empty((len(keys), self._width), np.float16), find(self._keys(), keys), 0
        for path, segment in self._segments.items():
            if (wanted := np.flatnonzero((start <= places) & (places < start + len(segment.keys)))).size:
                try:
                    features[wanted] = self._read_rows(path, places[wanted] - start)
                except (OSError, ValueError) as error:
                    logger.warning("The features in %s are damaged (%s), and will be computed again", path, error)
                    self._drop(path)
                    raise DamagedSegment(path) from error
            start += len(segment.keys)
        return widen(features)

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        """Keep as many as fit."""
        if not (count := min(len(keys), self._room(self._root.glob("*/*")))):
            return
        path = self._folder / f"{max((int(path.name) for path in self._segments), default=0) + 1:08}"
        keys, features = keys[:count], np.ascontiguousarray(features[:count])
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, HEADER + keys.tobytes() + _checksums(keys, features).tobytes() + features.tobytes())
            self._open(path)
        except OSError as error:
            logger.warning("Features are not cached, so they will be computed again: %s", error)

    def make_room(self, samples: int) -> None:
        """Delete the other generations, unless this many more samples fit beside them."""
        if self._room(self._root.glob("*/*")) < samples:
            keep_generations(self._root, {self._folder.name})

    def fillable(self, keys: np.ndarray) -> np.ndarray:
        """Return the positions of the keys that are missing, as far as they would fit after `make_room`."""
        return np.flatnonzero(~self.has(keys))[: self._room(self._segments)]

    def prune(self, live: np.ndarray) -> None:
        """Delete the segments that hold none of these keys."""
        for path in [path for path, segment in self._segments.items() if not np.isin(segment.keys, live).any()]:
            self._drop(path)

    def _open(self, path: Path) -> None:
        """Read a segment's keys and checksums, or delete the file if it is no segment."""
        with path.open("rb") as file:
            if (header := file.read(len(HEADER))) in CHECKSUM_BYTES and path.name.isdigit():
                count, left_over = divmod(path.stat().st_size - len(HEADER), self._row_bytes(header))
                if not left_over:
                    keys = np.fromfile(file, np.uint64, count)
                    checksums = np.fromfile(file, np.uint32, count) if header == HEADER else None
                    self._segments[path] = _Segment(keys, checksums, file.tell())
                    return
        path.unlink()

    def _read_rows(self, path: Path, rows: np.ndarray) -> np.ndarray:
        """Read row by row, since a mapped file would count against the board's memory."""
        segment, features = self._segments[path], np.empty((len(rows), self._width), np.float16)
        offsets = segment.features_offset + rows * 2 * self._width
        with path.open("rb", buffering=0) as file:
            for at, offset in enumerate(offsets.tolist()):
                file.seek(offset)
                file.readinto(features[at])
        if segment.checksums is None:
            if not np.isfinite(widen(features)).all():
                raise ValueError("a value is not finite")
        elif not np.array_equal(_checksums(segment.keys[rows], features), segment.checksums[rows]):
            raise ValueError("a checksum is wrong")
        return features

    def _drop(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        del self._segments[path]

    def _row_bytes(self, header: bytes) -> int:
        return KEY_BYTES + CHECKSUM_BYTES[header] + 2 * self._width

    def _keys(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint64), *(segment.keys for segment in self._segments.values())])

    def _room(self, beside: Iterable[Path]) -> int:
        room_bytes = self._limit_bytes - len(HEADER) - sum(path.stat().st_size for path in beside)
        return max(0, int(room_bytes // self._row_bytes(HEADER)))


def _checksums(keys: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Each starts from the row's key, so that a sound row in the wrong place fails too."""
    return np.fromiter(map(zlib.crc32, features, keys.astype(np.uint32).tolist()), np.uint32, len(keys))


def widen(features: np.ndarray) -> np.ndarray:
    """Look each float16 up, since NumPy's cast would take longer than all the rest of a read."""
    return _WIDE.take(features.view(np.uint16), mode="wrap")


def keep_generations(root: Path, generations: set[str]) -> None:
    for folder in root.glob("*"):
        if folder.name not in generations:
            shutil.rmtree(folder)
