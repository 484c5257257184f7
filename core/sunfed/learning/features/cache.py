"""Features on disk, by generation and sample key, within a size limit. Losing any of it costs only time."""

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sunfed.data.sample_index import find
from sunfed.storage.blobs import write_atomically

log = logging.getLogger(__name__)

HEADER = b"SFF1"  # then a segment's keys, then its features as float16
KEY_BYTES = 8
_WIDE = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class FeatureCache:
    def __init__(self, root: Path, generation: str, width: int, limit_bytes: float) -> None:
        self._root, self._folder = root, root / generation
        self._width, self._limit_bytes = width, limit_bytes
        self._segments: dict[Path, np.ndarray] = {}
        for path in sorted(self._folder.glob("*")):
            count, left_over = divmod(path.stat().st_size - len(HEADER), KEY_BYTES + 2 * width)
            with path.open("rb") as file:
                if file.read(len(HEADER)) == HEADER and not left_over and path.name.isdigit():
                    self._segments[path] = np.fromfile(file, np.uint64, count)
            if path not in self._segments:
                path.unlink()

    def has(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self._keys())

    def read(self, keys: np.ndarray) -> np.ndarray:
        """Read row by row, since a mapped file would count against the board's memory."""
        features, places, start = np.empty((len(keys), self._width), np.float16), find(self._keys(), keys), 0
        for path, held in self._segments.items():
            if (wanted := np.flatnonzero((start <= places) & (places < start + len(held)))).size:
                offsets = len(HEADER) + KEY_BYTES * len(held) + (places[wanted] - start) * 2 * self._width
                with path.open("rb", buffering=0) as file:
                    for row, offset in zip(wanted.tolist(), offsets.tolist(), strict=True):
                        file.seek(offset)
                        file.readinto(features[row])
            start += len(held)
        return widen(features)

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        """Keep as many as fit."""
        if not (count := min(len(keys), self._room(self._root.glob("*/*")))):
            return
        path = self._folder / f"{max((int(path.name) for path in self._segments), default=0) + 1:08}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, HEADER + keys[:count].tobytes() + features[:count].tobytes())
            self._segments[path] = keys[:count].copy()
        except OSError as error:
            log.warning("Features are not cached, so they will be computed again: %s", error)

    def make_room(self, samples: int) -> None:
        """Delete the other generations, unless this many more samples fit beside them."""
        if self._room(self._root.glob("*/*")) < samples:
            keep_generations(self._root, {self._folder.name})

    def fillable(self, keys: np.ndarray) -> np.ndarray:
        """Return the positions of the keys that are missing, as far as they would fit after `make_room`."""
        return np.flatnonzero(~self.has(keys))[: self._room(self._segments)]

    def prune(self, live: np.ndarray) -> None:
        """Delete the segments that hold none of these keys."""
        for path in [path for path, held in self._segments.items() if not np.isin(held, live).any()]:
            path.unlink()
            del self._segments[path]

    def _keys(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint64), *self._segments.values()])

    def _room(self, beside: Iterable[Path]) -> int:
        room_bytes = self._limit_bytes - len(HEADER) - sum(path.stat().st_size for path in beside)
        return max(0, int(room_bytes // (KEY_BYTES + 2 * self._width)))


def widen(features: np.ndarray) -> np.ndarray:
    """Looking each float16 up takes a third of the time of NumPy's cast."""
    return _WIDE.take(features.view(np.uint16), mode="wrap")


def keep_generations(root: Path, generations: set[str]) -> None:
    for folder in root.glob("*"):
        if folder.name not in generations:
            shutil.rmtree(folder)
