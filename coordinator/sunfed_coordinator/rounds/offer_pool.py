"""Holds offers, and says when it is time to select: everyone who is due has spoken, or the wait is over."""

import math
from collections.abc import Iterable

from sunfed.protocol.messages import Offer
from sunfed.units import HOUR_S

# A node that missed one gathering does not hold up the next ones, until it speaks or this much time has passed.
SILENCE_S = 12 * HOUR_S
# Selecting looks at every offer, so after it found nobody it rests this long for each of them.
REST_S_PER_OFFER = 0.1


class OfferPool:
    """Nothing here is stored, since a node repeats its offer until it is taken up."""

    def __init__(self) -> None:
        self.closes_s = self._began_s = math.inf
        self._offers: dict[str, tuple[Offer, float]] = {}
        self._due_s: dict[str, float] = {}
        self._awaited: set[str] = set()
        self._expected: set[str] = set()  # told to offer again
        self._latest: dict[str, tuple[Offer, float]] = {}  # taken up or not
        self._news = False
        self._rested_s = -math.inf

    @property
    def wake_at_s(self) -> float:
        return self._rested_s if self._news and self.closes_s == math.inf and self._offers else self.closes_s

    def add(self, node: str, offer: Offer, now_s: float) -> None:
        self._offers[node] = offer, now_s + offer.expires_in_s
        self._latest[node] = offer, now_s + max(offer.expires_in_s, offer.next_in_s) + HOUR_S
        self._expected.discard(node)
        self._due_s[node] = now_s + offer.next_in_s
        self._awaited.discard(node)
        self._news = True

    def expect(self, node: str) -> None:
        """Wait for a node that is about to offer again."""
        self.forget(node)
        self._awaited.add(node)
        self._expected.add(node)

    @property
    def is_expecting(self) -> bool:
        return bool(self._expected)

    def latest(self, now_s: float) -> dict[str, Offer]:
        """The last offer of each node that is not overdue with its next."""
        return {node: offer for node, (offer, until_s) in self._latest.items() if until_s >= now_s}

    def forget(self, node: str) -> None:
        self._offers.pop(node, None)
        self._due_s.pop(node, None)
        self._expected.discard(node)
        self._awaited.discard(node)

    def stir(self) -> None:
        """Look at the standing offers again, since something else has changed."""
        self._news, self._rested_s = True, -math.inf

    def is_complete(self, members: Iterable[str], at_least: int, wait_s: float, now_s: float) -> bool:
        """The first call with news in hand starts the wait."""
        if not (self._offers and self._news) or now_s < self._rested_s:
            self.closes_s = math.inf
            return False
        if self.closes_s == math.inf:
            self._began_s, absent = now_s, (node for node in members if node not in self._offers)
            self._awaited = {node for node in absent if self._due_s.get(node, now_s) <= now_s + wait_s}
        self.closes_s = self._began_s + wait_s
        return now_s >= self.closes_s or (not self._awaited and len(self._offers) >= at_least)

    def offers(self, now_s: float) -> dict[str, Offer]:
        self._offers = {node: entry for node, entry in self._offers.items() if entry[1] >= now_s}
        return {node: self._offers[node][0] for node in sorted(self._offers)}

    def close(self, taken: Iterable[str], wait_s: float, now_s: float) -> None:
        """End this gathering. The offers that were not taken go on standing."""
        for node in taken:
            del self._offers[node]
        self._due_s |= dict.fromkeys(self._awaited, now_s + wait_s + SILENCE_S)
        self._awaited, self.closes_s, self._news = set(), math.inf, False
        self._rested_s = now_s + REST_S_PER_OFFER * len(self._offers)
