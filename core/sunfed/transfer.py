"""Pulls blobs in chunks. The receiver asks, so a lost chunk costs one chunk and no broker queue ever holds a model."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sunfed.machine import Fetched, Send
from sunfed.messages import CHUNK_BYTES, Chunk, Want
from sunfed.records import Blob

# Four chunks keep a link busy, and delay other messages by about two seconds at 1 Mbit/s.
PEER_WINDOW = 4
TOTAL_WINDOW = 64
FIRST_TIMEOUT_S = 20.0
LAST_TIMEOUT_S = 640.0


class Inbox(Protocol):
    """Where partly received blobs wait."""

    def size_bytes(self, peer: str, digest: str) -> int: ...

    def append(self, peer: str, digest: str, data: bytes) -> None: ...

    def finish(self, peer: str, digest: str) -> bool:
        """Store the blob if its hash is right. Either way, forget the part."""

    def keep_only(self, peer: str, digests: Collection[str]) -> None:
        """Forget this peer's other parts."""


@dataclass
class _Pull:
    """The blobs wanted from one peer. Only the first is under way."""

    blobs: list[Blob]
    stored_bytes: int = 0
    asked: set[int] = field(default_factory=set)
    early: dict[int, bytes] = field(default_factory=dict)  # chunks that overtook an earlier one
    timeout_s: float = FIRST_TIMEOUT_S
    due_s: float = math.inf


class Transfers:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._active: dict[str, _Pull] = {}
        self._waiting: dict[str, _Pull] = {}

    def wake_at_s(self) -> float:
        return min((pull.due_s for pull in self._active.values()), default=math.inf)

    def fetch(self, peer: str, blobs: Sequence[Blob], now_s: float) -> list[Send | Fetched]:
        old = self._active.get(peer) or self._waiting.get(peer)
        if old and old.blobs == list(blobs):
            return []
        self._active.pop(peer, None)
        self._waiting.pop(peer, None)
        if blobs:  # until then a part is kept, since the next round often wants the same blob
            self._inbox.keep_only(peer, {blob.digest for blob in blobs})
            self._waiting[peer] = _Pull(list(blobs))
        return self._admit(now_s)

    def receive(self, peer: str, chunk: Chunk, now_s: float) -> list[Send | Fetched]:
        pull = self._active.get(peer)
        if not pull or chunk.digest != pull.blobs[0].digest or chunk.offset not in pull.asked:
            return []
        if len(chunk.data) != min(CHUNK_BYTES, pull.blobs[0].size_bytes - chunk.offset):
            return []
        pull.asked.remove(chunk.offset)
        pull.early[chunk.offset] = chunk.data
        while data := pull.early.pop(pull.stored_bytes, None):
            self._inbox.append(peer, chunk.digest, data)
            pull.stored_bytes += len(data)
        return self._advance(peer, pull, now_s) + self._admit(now_s)

    def tick(self, now_s: float) -> list[Send | Fetched]:
        """Send stalled peers to the back of the queue, so that they cannot hold the window against the others."""
        for peer in [peer for peer, pull in self._active.items() if pull.due_s <= now_s]:
            pull = self._waiting[peer] = self._active.pop(peer)
            pull.timeout_s = min(2 * pull.timeout_s, LAST_TIMEOUT_S)
        return self._admit(now_s)

    def _admit(self, now_s: float) -> list[Send | Fetched]:
        out: list[Send | Fetched] = []
        while self._waiting and len(self._active) < TOTAL_WINDOW // PEER_WINDOW:
            peer = next(iter(self._waiting))
            pull = self._active[peer] = self._waiting.pop(peer)
            self._resume(peer, pull)
            out += self._advance(peer, pull, now_s)
        return out

    def _resume(self, peer: str, pull: _Pull) -> None:
        pull.stored_bytes = self._inbox.size_bytes(peer, pull.blobs[0].digest)
        pull.asked.clear()
        pull.early.clear()

    def _advance(self, peer: str, pull: _Pull, now_s: float) -> list[Send | Fetched]:
        out: list[Send | Fetched] = []
        while pull.stored_bytes >= pull.blobs[0].size_bytes:
            if not self._inbox.finish(peer, pull.blobs[0].digest):
                # Start again only after a timeout: a sender whose copy is damaged must not keep the radio busy.
                pull.due_s = now_s + LAST_TIMEOUT_S
                return out
            out.append(Fetched(peer, pull.blobs.pop(0)))
            if not pull.blobs:
                del self._active[peer]
                return out
            self._resume(peer, pull)
        blob = pull.blobs[0]
        end = min(blob.size_bytes, pull.stored_bytes + PEER_WINDOW * CHUNK_BYTES)
        for offset in range(pull.stored_bytes, end, CHUNK_BYTES):
            if offset not in pull.asked and offset not in pull.early:
                pull.asked.add(offset)
                out.append(Send(peer, Want(digest=blob.digest, offset=offset)))
        pull.due_s = now_s + pull.timeout_s
        return out
