"""Appends predictions to a CSV or JSON-lines file of bounded size."""

import csv
import io
import json
import os
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from sunfed import formatting
from sunfed.runtime.predictions import Prediction

COLUMNS = ("time", *Prediction._fields, "model")
BUFFER_BYTES = 1 << 16


class Results:
    def __init__(self, path: Path, room_bytes: float) -> None:
        self.path, self.older = path, path.with_suffix(f".1{path.suffix}")
        self._half_bytes = room_bytes / 2
        self._is_csv = path.suffix == ".csv"
        self._buffer = bytearray()

    def add(self, prediction: Prediction, model: str) -> None:
        row = (datetime.now(timezone.utc).isoformat(timespec="seconds"), *prediction, model[:12])
        line = _csv_line(row) if self._is_csv else json.dumps(dict(zip(COLUMNS, row, strict=True))).encode() + b"\n"
        if len(self._buffer) + len(line) > min(BUFFER_BYTES, self._half_bytes / 2):
            self.flush()
        self._buffer += line

    def discard(self) -> None:
        """Drop what is not yet written, since its files will be tried again."""
        self._buffer.clear()

    def flush(self) -> None:
        """Return once the rows are on disk."""
        if not self._buffer:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.exists() and self.path.stat().st_size + len(self._buffer) > self._half_bytes:
            self.path.replace(self.older)
        with self.path.open("a+b") as file:
            if not file.tell():
                file.write(_csv_line(COLUMNS) if self._is_csv else b"")
            elif file.seek(-1, os.SEEK_END) >= 0 and file.read() != b"\n":  # a power cut tore the last row
                file.write(b"\n")
            file.write(self._buffer)
            file.flush()
            os.fsync(file.fileno())
        self._buffer.clear()


def _csv_line(row: tuple[Any, ...]) -> bytes:
    cells = (formatting.cell(it) if isinstance(it, str) else it for it in row)
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue().encode(errors="backslashreplace")
