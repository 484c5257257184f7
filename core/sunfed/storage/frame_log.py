"""A station's record of its frames: their features, the events that they make up, and the counts by hour.

The serving child writes it, and the agent reads what is to be sent. Each change is one transaction, and a frame that
is entered twice counts once, so a power cut neither loses nor doubles a count.
"""

import secrets
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from sunfed.protocol.messages import Counts, Picture
from sunfed.units import HOUR_S

FILE_NAME = "frames-v1.sqlite"
MESSAGE_BYTES = 32_000  # of counts, before the hour that passes it
MOST_VOTES = 2000  # frames that decide an event's class
REMEMBERED_PER_KEPT = 5  # frames that are still known, should they be moved, after their features have gone

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS events (id INTEGER PRIMARY KEY AUTOINCREMENT, start_s REAL, label TEXT, asked INT DEFAULT 0);
CREATE TABLE IF NOT EXISTS frames (
    key INT, taken_s REAL, camera_s REAL, camera BLOB, path BLOB, event INT, label TEXT, score REAL,
    signature BLOB, generation TEXT, features BLOB, UNIQUE (key, taken_s));
CREATE INDEX IF NOT EXISTS frames_by_time ON frames (camera, taken_s);
CREATE INDEX IF NOT EXISTS frames_by_event ON frames (event);
CREATE TABLE IF NOT EXISTS counts (hour_s INT, label TEXT, events INT, PRIMARY KEY (hour_s, label)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS hours (revision INTEGER PRIMARY KEY AUTOINCREMENT, hour_s INT UNIQUE);
CREATE TABLE IF NOT EXISTS pictures (
    number INTEGER PRIMARY KEY AUTOINCREMENT, key INT, taken_s REAL, reason TEXT, data BLOB);
CREATE TABLE IF NOT EXISTS remembered (key INT, taken_s REAL, UNIQUE (key, taken_s));
"""
_SIGN = 1 << 63  # keys have 64 bits, and SQLite's integers are signed


class Frame(NamedTuple):
    key: int  # of its content
    taken_s: float
    camera_s: float | None  # by the camera's own clock, which may be wrong but keeps its gaps when files are copied
    camera: bytes
    path: bytes
    event: int
    label: str
    score: float
    signature: bytes
    generation: str
    features: bytes  # float16


class FrameLog:
    """Use one for each thread."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, timeout=60)
        if not self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'remembered'").fetchone():
            self._db.executescript(_SCHEMA)
        if self.fact("log") is None:
            with self._db:
                self._db.execute("INSERT OR IGNORE INTO facts VALUES ('log', ?)", (secrets.randbits(52),))

    def transaction(self) -> AbstractContextManager[Any]:
        return self._db

    def close(self) -> None:
        self._db.close()

    def fact(self, name: str) -> Any:
        return next((value for (value,) in self._db.execute("SELECT value FROM facts WHERE name = ?", (name,))), None)

    def note(self, name: str, value: Any) -> None:
        self._db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, value))

    # Frames and events

    def has(self, key: int, taken_s: float) -> bool:
        queries = (f"SELECT 1 FROM {table} WHERE key = ? AND taken_s = ?" for table in ("frames", "remembered"))
        return any(self._db.execute(query, (key - _SIGN, taken_s)).fetchone() for query in queries)

    def copies(self, key: int, most: int) -> list[Frame]:
        return self._frames("WHERE key = ? ORDER BY taken_s DESC LIMIT ?", key - _SIGN, most)

    def move(self, frame: Frame, path: bytes) -> None:
        self._db.execute(
            "UPDATE frames SET path = ? WHERE key = ? AND taken_s = ?", (path, frame.key - _SIGN, frame.taken_s)
        )

    def add(self, frame: Frame) -> None:
        self._db.execute(f"INSERT INTO frames VALUES ({', '.join('?' * len(frame))})", (frame.key - _SIGN, *frame[1:]))

    def near(self, camera: bytes, taken_s: float, within_s: float, most: int) -> list[Frame]:
        """Return up to `most` of a camera's frames on each side of a time."""
        side = "WHERE camera = ? AND taken_s BETWEEN ? AND ? ORDER BY taken_s {0}, rowid {0} LIMIT ?"
        before = self._frames(side.format("DESC"), camera, taken_s - within_s, taken_s, most)
        return before + self._frames(side.format("ASC"), camera, taken_s + 1e-6, taken_s + within_s, most)

    def begin_event(self, start_s: float) -> int:
        return self._db.execute("INSERT INTO events (start_s) VALUES (?)", (start_s,)).lastrowid or 0

    def start_s(self, event: int) -> float:
        return self._db.execute("SELECT start_s FROM events WHERE id = ?", (event,)).fetchone()[0]

    def votes(self, event: int) -> dict[str, float]:
        voters = "SELECT label, score FROM frames WHERE event = ? ORDER BY rowid DESC LIMIT ?"
        return dict(self._db.execute(f"SELECT label, sum(score) FROM ({voters}) GROUP BY label", (event, MOST_VOTES)))

    def label_event(self, event: int, label: str) -> None:
        """Count it under `label`, in place of any earlier one."""
        start_s, old = self._db.execute("SELECT start_s, label FROM events WHERE id = ?", (event,)).fetchone()
        if old == label:
            return
        hour_s = int(start_s // HOUR_S * HOUR_S)
        self._db.execute("UPDATE events SET label = ? WHERE id = ?", (label, event))
        self._db.execute("UPDATE counts SET events = events - 1 WHERE hour_s = ? AND label = ?", (hour_s, old))
        self._db.execute(
            "INSERT INTO counts VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET events = events + 1", (hour_s, label)
        )
        self._db.execute("INSERT OR REPLACE INTO hours (hour_s) VALUES (?)", (hour_s,))

    def recent_counts(self, rows: int) -> dict[str, int]:
        query = "SELECT label, sum(events) FROM (SELECT * FROM counts ORDER BY hour_s DESC LIMIT ?) GROUP BY label"
        return dict(self._db.execute(query, (rows,)))

    def slabs(self, generation: str, size: int) -> Iterator[list[Frame]]:
        """Yield the frames whose features are of this generation."""
        first, last = self._db.execute("SELECT coalesce(min(rowid), 1), coalesce(max(rowid), 0) FROM frames").fetchone()
        for start in range(first, last + 1, size):
            if slab := self._frames(
                "WHERE rowid BETWEEN ? AND ? AND generation = ?", start, start + size - 1, generation
            ):
                yield slab

    def label_frames(self, frames: Iterable[Frame]) -> None:
        rows = ((frame.label, frame.score, frame.key - _SIGN, frame.taken_s) for frame in frames)
        self._db.executemany("UPDATE frames SET label = ?, score = ? WHERE key = ? AND taken_s = ?", rows)

    def features(self, key: int, generation: str) -> bytes | None:
        found = self._frames("WHERE key = ? AND generation = ? LIMIT 1", key - _SIGN, generation)
        return found[0].features if found else None

    def keep_newest(self, frames: int) -> None:
        """The counts of the events that go stay as they are."""
        older = "FROM {0} WHERE rowid <= (SELECT max(rowid) FROM {0}) - ?".format
        old = set(self._db.execute(f"SELECT event {older('frames')}", (frames,)))  # DISTINCT would scan a whole index
        self._db.execute(f"INSERT OR IGNORE INTO remembered SELECT key, taken_s {older('frames')}", (frames,))
        self._db.execute(f"DELETE {older('frames')}", (frames,))
        self._db.execute(f"DELETE {older('remembered')}", (REMEMBERED_PER_KEPT * frames,))
        self._db.executemany(
            "DELETE FROM events WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM frames WHERE event = ?1)", old
        )

    # Pictures for labelling

    def newest(self, generation: str, asked: bool, most: int) -> list[Frame]:
        """Return the newest frames of the events that have, or have not, been asked about."""
        among = "(SELECT asked FROM events WHERE id = event) = ?"
        return self._frames(f"WHERE generation = ? AND {among} ORDER BY rowid DESC LIMIT ?", generation, asked, most)

    def mark_asked(self, frame: Frame) -> None:
        """Its copies are marked too, whatever events they are in."""
        copies = "SELECT event FROM frames WHERE key = ?"
        self._db.execute(f"UPDATE events SET asked = 1 WHERE id IN ({copies})", (frame.key - _SIGN,))

    def queue(self, picture: Picture) -> None:
        row = picture.key - _SIGN, picture.taken_s, picture.reason, picture.data
        self._db.execute("INSERT INTO pictures VALUES (NULL, ?, ?, ?, ?)", row)

    def forget_pictures(self, upto: int) -> None:
        self._db.execute("DELETE FROM pictures WHERE number <= ?", (upto,))

    def last_number(self, table: str) -> int:
        """The highest that events, hours or pictures have ever had."""
        return self._db.execute(
            "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = ?", (table,)
        ).fetchone()[0]

    def has_unasked(self) -> bool:
        """Whether choosing may find a frame: it has not run out, or an event has come since."""
        return self.fact("exhausted") != self.last_number("events") > 0

    # What is to be sent

    def picture_after(self, number: int) -> tuple[int, Picture] | None:
        row = self._db.execute("SELECT * FROM pictures WHERE number > ? ORDER BY number", (number,)).fetchone()
        return row and (row[0], Picture(key=row[1] + _SIGN, taken_s=row[2], reason=row[3], data=row[4]))

    def counts_after(self, revision: int) -> Counts:
        query = (
            "SELECT revision, hour_s, label, events FROM hours JOIN counts USING (hour_s) WHERE revision > ? ORDER BY 1"
        )
        hours: dict[int, dict[str, int]] = defaultdict(dict)
        upto, size_bytes = revision, 0
        for number, hour_s, label, events in self._db.execute(query, (revision,)):
            if size_bytes > MESSAGE_BYTES and hour_s not in hours:
                break
            hours[hour_s] |= {label: events} if events else {}
            upto, size_bytes = number, size_bytes + len(label.encode()) + 16
        return Counts(log=self.fact("log"), after=revision, upto=upto, hours=tuple(hours.items()))

    def _frames(self, rest: str, *values: Any) -> list[Frame]:
        rows: Sequence[Any] = self._db.execute(f"SELECT * FROM frames {rest}", values).fetchall()
        return [Frame(key + _SIGN, *others) for key, *others in rows]


def set_aside(path: Path) -> None:
    path.replace(path.with_suffix(".damaged"))
    for suffix in ("-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
