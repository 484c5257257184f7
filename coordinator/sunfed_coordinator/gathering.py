"""Holds offers until it is time to select: everyone who is due has spoken, or the wait is over."""

import math
from collections.abc import Iterable

from sunfed.messages import Offer
from sunfed.units import HOUR_S

# A node that missed one gathering does not hold up the next ones, until it speaks or this much time has passed.
SILENCE_S = 12 * HOUR_S


class Gathering:
    """Nothing here is stored, since a node repeats its offer until it is answered."""

    def __init__(self, wait_s: float) -> None:
        self.closes_s = math.inf
        self._wait_s = wait_s
        self._offers: dict[str, tuple[Offer, float]] = {}
        self._due_s: dict[str, float] = {}
        self._awaited: set[str] = set()

    def add(self, node: str, offer: Offer, now_s: float) -> None:
        self._offers[node] = offer, now_s + offer.expires_in_s
        self._due_s[node] = now_s + offer.next_in_s
        self._awaited.discard(node)

    def expect(self, node: str) -> None:
        """Wait for a node that is about to offer again."""
        self._offers.pop(node, None)
        self._due_s.pop(node, None)
        self._awaited.add(node)

    def is_complete(self, members: Iterable[str], at_least: int, now_s: float) -> bool:
        """The first call with an offer in hand starts the wait."""
        if not self._offers:
            self.closes_s = math.inf
            return False
        if self.closes_s == math.inf:
            self.closes_s = now_s + self._wait_s
            absent = (node for node in members if node not in self._offers)
            self._awaited = {node for node in absent if self._due_s.get(node, now_s) <= self.closes_s}
        return now_s >= self.closes_s or (not self._awaited and len(self._offers) >= at_least)

    def take(self, now_s: float) -> dict[str, Offer]:
        offers = {node: offer for node, (offer, expiry_s) in sorted(self._offers.items()) if expiry_s >= now_s}
        self._due_s |= dict.fromkeys(self._awaited, now_s + self._wait_s + SILENCE_S)
        self._offers, self._awaited, self.closes_s = {}, set(), math.inf
        return offers
