"""Received messages wait here. Peers take turns, and each has a rate, so that one cannot crowd out the others."""

import logging
import math
import threading
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from sunfed.protocol.frames import MAX_FRAME_BYTES

logger = logging.getLogger(__name__)

# A peer that is faster than its rate is made to wait. An honest one asks for a few chunks at a time, so it loses none.
RATE_PER_S, BURST = 100, 500
PEER_MESSAGES, PEER_BYTES = 64, 1 << 20
TOTAL_BYTES = 64 << 20


@dataclass
class _Pile:
    payloads: deque[bytes] = field(default_factory=deque)
    size_bytes: int = 0
    overflowed: bool = False


class ReceiveQueue:
    """One thread may `put` while another takes. What is dropped is sent again, like anything that the link loses."""

    def __init__(self) -> None:
        self._piles: OrderedDict[str, _Pile] = OrderedDict()  # the next peer first
        self._ready_s: OrderedDict[str, float] = OrderedDict()  # when a peer's next message may be taken
        self._size_bytes = 0
        self._lock = threading.Lock()

    def put(self, peer: str, payload: bytes) -> bool:
        """Return whether it is the only message waiting from this peer."""
        if len(payload) > MAX_FRAME_BYTES:
            logger.warning("%s sent %d bytes at once, and the limit is %d", peer, len(payload), MAX_FRAME_BYTES)
            return False
        with self._lock:
            pile = self._piles.get(peer) or _Pile()
            if payload in pile.payloads or self._size_bytes + len(payload) > TOTAL_BYTES:
                return False
            if len(pile.payloads) < PEER_MESSAGES and pile.size_bytes + len(payload) <= PEER_BYTES:
                self._piles[peer] = pile
                pile.payloads.append(payload)
                pile.size_bytes += len(payload)
                self._size_bytes += len(payload)
                return len(pile.payloads) == 1
        if not pile.overflowed:
            pile.overflowed = True
            logger.warning("%s sends more than %d messages a second, so some are dropped", peer, RATE_PER_S)
        return False

    def ready_at_s(self, now_s: float) -> float:
        """When `take` next has something."""
        soonest_s = math.inf
        with self._lock:
            for peer in self._piles:
                if (soonest_s := min(soonest_s, self._ready_s.get(peer, now_s))) <= now_s:
                    break
        return soonest_s

    def take(self, now_s: float) -> tuple[str, bytes] | None:
        rested_s = now_s - BURST / RATE_PER_S
        with self._lock:
            peer = next((peer for peer in self._piles if self._ready_s.get(peer, now_s) <= now_s), None)
            if peer is None:
                return None
            pile = self._piles.pop(peer)
            payload = pile.payloads.popleft()
            pile.size_bytes -= len(payload)
            self._size_bytes -= len(payload)
            if pile.payloads:
                self._piles[peer] = pile
            self._ready_s[peer] = max(self._ready_s.pop(peer, rested_s), rested_s) + 1 / RATE_PER_S
            while next(iter(self._ready_s.values())) < rested_s:
                self._ready_s.popitem(last=False)
        return peer, payload
