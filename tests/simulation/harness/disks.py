"""A station's disk in memory. Power may fail at any of its operations, and it may be full."""

import errno
import math
from collections import defaultdict

import msgpack

from sunfed.errors import MissingBlob
from sunfed.records import Blob, digest_of


class PowerCut(BaseException):
    """Not an Exception, so that nothing under test can catch it."""


class Violation(AssertionError):
    """An invariant does not hold."""


def require(condition, problem):
    if not condition:
        raise Violation(problem)


class Disk:
    """Serves as the store. `blobs` and `inbox` are the other two ports."""

    def __init__(self):
        self.fuse = math.inf  # operations until the power fails
        self.full = False
        self.state, self.history = {}, []
        self.writes = []  # since the last commit; a row of history has no key
        self.blobs, self.inbox = Blobs(self), Inbox(self)

    def operate(self, needs_room=False):
        self.fuse -= 1
        if self.fuse <= 0:
            self.fuse = math.inf
            raise PowerCut
        if needs_room and self.full:
            raise OSError(errno.ENOSPC, "No space left on device")

    def save(self, _owner, key, record):
        self.writes.append((key, record))

    def log(self, _owner, _at_s, record):
        self.writes.append((None, record))

    def commit(self):
        """Return what was written."""
        writes, self.writes = self.writes, []
        for key, record in writes:
            if key is None:
                self.history.append(record)
            elif record is None:
                self.state.pop(key, None)
            else:
                self.state[key] = record
        return writes

    def load(self):
        return {key: msgpack.unpackb(record.pack()) for key, record in self.state.items()}


class Blobs:
    def __init__(self, disk):
        self.disk, self.files = disk, {}
        self.lost = set()  # on purpose, by a test

    def put(self, data):
        self.disk.operate(needs_room=True)
        self.files[digest := digest_of(data)] = data
        return Blob(digest=digest, size_bytes=len(data))

    def read(self, digest, offset=0, size=None):
        if digest not in self.files:
            require(digest in self.lost, f"blob {digest[:8]} is needed, and was swept or never stored")
            raise MissingBlob(digest, "memory")
        return self.files[digest][offset : None if size is None else offset + size]

    def check(self, digest):
        self.read(digest)

    def lose(self, digest):
        self.lost.add(digest)
        del self.files[digest]

    def sweep(self, in_use):
        self.files = {digest: data for digest, data in self.files.items() if digest in in_use}


class Inbox:
    def __init__(self, disk):
        self.disk, self.parts = disk, defaultdict(bytes)

    def size_bytes(self, peer, digest):
        return len(self.parts.get((peer, digest), b""))

    def append(self, peer, digest, data):
        self.disk.operate(needs_room=True)
        self.parts[peer, digest] += data

    def finish(self, peer, digest):
        if intact := digest_of(self.parts[peer, digest]) == digest:
            self.disk.blobs.put(self.parts[peer, digest])
        self.disk.operate()
        del self.parts[peer, digest]
        return intact

    def keep_only(self, peer, digests):
        for key in [key for key in self.parts if key[0] == peer and key[1] not in digests]:
            del self.parts[key]

    def tear(self, rng):
        """Parts are not synced, so a power cut may leave less of them, or zeros."""
        for key, part in self.parts.items():
            kept = rng.randint(0, len(part))
            self.parts[key] = rng.choice([part, part[:kept], part[:kept].ljust(len(part), b"\0")])
