"""State and history in SQLite. Writes gather in memory, and `commit` makes all of them durable or none."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgpack

from sunfed.errors import InputError
from sunfed.records import Record

VERSION = 1
FILE_NAME = "store.sqlite"

RecordT = TypeVar("RecordT", bound=Record)

_SCHEMA = f"""
BEGIN;
CREATE TABLE state (owner TEXT, key TEXT, value BLOB, PRIMARY KEY (owner, key)) WITHOUT ROWID;
CREATE TABLE history (kind TEXT, owner TEXT, at_s REAL, value BLOB);
CREATE INDEX history_by_kind ON history (kind);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Row(NamedTuple):
    owner: str
    at_s: float
    record: Any


class Store:
    def __init__(self, folder: Path) -> None:
        path = folder / FILE_NAME
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path)
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")  # a receipt promises that the update is on disk
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._db.executescript(_SCHEMA)
        except (OSError, sqlite3.DatabaseError) as error:
            raise InputError(f"{path}: {error}. Use a folder that you can write to, or move this file away.") from error
        if version > VERSION:
            raise InputError(f"{path} has format {version}, and this sunfed reads {VERSION}. Upgrade sunfed.")
        self._state: dict[str, dict[str, Record | None]] = defaultdict(dict)
        self._history: list[Row] = []

    def save(self, owner: str, key: str, record: Record | None) -> None:
        self._state[owner][key] = record

    def log(self, owner: str, at_s: float, record: Record) -> None:
        self._history.append(Row(owner, at_s, record))

    def load(self, owner: str) -> dict[str, Any]:
        """Return each key's record as plain data, for its machine to validate."""
        rows = self._db.execute("SELECT key, value FROM state WHERE owner = ?", (owner,))
        saved = {key: msgpack.unpackb(value) for key, value in rows}
        saved |= {key: record and record.model_dump() for key, record in self._state.get(owner, {}).items()}
        return {key: value for key, value in saved.items() if value is not None}

    def history(self, kind: type[RecordT]) -> Iterator[Row]:
        """Yield the committed rows of one kind, oldest first."""
        query = "SELECT owner, at_s, value FROM history WHERE kind = ? ORDER BY rowid"
        for owner, at_s, value in self._db.execute(query, (kind.__name__,)):
            yield Row(owner, at_s, kind.model_validate(msgpack.unpackb(value)))

    @property
    def dirty(self) -> bool:
        return bool(self._state or self._history)

    def commit(self) -> None:
        changes = [(owner, key, record) for owner, keys in self._state.items() for key, record in keys.items()]
        state = ((owner, key, record.pack()) for owner, key, record in changes if record)
        gone = ((owner, key) for owner, key, record in changes if not record)
        history = ((type(row.record).__name__, row.owner, row.at_s, row.record.pack()) for row in self._history)
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO state VALUES (?, ?, ?)", state)
            self._db.executemany("DELETE FROM state WHERE owner = ? AND key = ?", gone)
            self._db.executemany("INSERT INTO history VALUES (?, ?, ?, ?)", history)
        self._state.clear()
        self._history.clear()

    def close(self) -> None:
        self._db.close()
