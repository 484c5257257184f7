"""What a service asks of its end of the sealing. An end sends nothing by itself, and reads no clock."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

Mail = tuple[str, bytes]  # a peer, and what is for it


class Opened(NamedTuple):
    payload: bytes | None = None  # from that peer, and newer than all before it
    replies: Sequence[bytes] = ()
    unsealed: bool = False  # it was no frame, so nothing in it can be believed


class Channel(Protocol):
    def seal(self, outbox: Sequence[Mail], now_s: float) -> list[Mail]:
        """Turn messages into frames, which should leave in this order."""

    def open(self, peer: str, frame: bytes, now_s: float) -> Opened:
        """`peer` is only the broker's word."""


class Unsealed:
    """For a fleet that has no keys, which is allowed on loopback only."""

    def seal(self, outbox: Sequence[Mail], now_s: float) -> list[Mail]:
        return list(outbox)

    def open(self, peer: str, frame: bytes, now_s: float) -> Opened:
        return Opened(frame)
