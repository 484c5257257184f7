"""A node's memory of its own sun and load, in hours of its own clock."""

import cmath
import math
from collections.abc import Iterable, Iterator

from sunfed.records import Record
from sunfed.units import DAY_S, HOUR_S
from sunfed_agent.power.sensor import Reading

KEPT_HOURS = 15 * 24
DAYLIGHT_W = 0.2
# A reading speaks for the time since the one before, unless the node was off or asleep in between.
LONGEST_GAP_S = 1800.0


class Tally(Record):
    """One hour's sums."""

    hour: int
    seen_s: float
    lit_s: float
    solar_j: float
    load_j: float


class Weather:
    def __init__(self, tallies: Iterable[Tally]) -> None:
        self.hours = {tally.hour: tally for tally in sorted(tallies, key=lambda tally: tally.hour)}
        self._last_s: float | None = None
        self._hour = 0
        self._seen_s = self._lit_s = self._solar_j = self._load_j = 0.0

    def add(self, reading: Reading, now_s: float) -> list[Tally]:
        """Take in a reading, and return the hours that it completes."""
        from_s, self._last_s = self._last_s, now_s
        solar_w, load_w = reading.solar_w, reading.load_w
        if from_s is None or now_s - from_s > LONGEST_GAP_S or solar_w is None or load_w is None:
            from_s, solar_w, load_w = now_s, 0.0, 0.0
        completed = []
        while True:
            if (hour := int(from_s // HOUR_S)) != self._hour:
                completed += self._close()
                self._hour = hour
            if from_s >= now_s:
                return completed
            until_s = min(now_s, (hour + 1) * HOUR_S)
            span_s, from_s = until_s - from_s, until_s
            self._seen_s += span_s
            self._lit_s += span_s * (solar_w > DAYLIGHT_W)
            self._solar_j += span_s * solar_w
            self._load_j += span_s * load_w

    def day_means_w(self, now_s: float) -> tuple[float, float] | None:
        """Mean solar and load power over the last 24 whole hours. Unseen time counts as dark, but not as idle."""
        solar_j = load_j = seen_s = 0.0
        for tally in self._recent(now_s, 24):
            solar_j, load_j, seen_s = solar_j + tally.solar_j, load_j + tally.load_j, seen_s + tally.seen_s
        return (solar_j / DAY_S, load_j / seen_s) if seen_s else None

    def noon_s(self, now_s: float) -> float:
        """Solar noon as a time of day: the middle of daylight.

        The peak of power would not do, since a controller throttles the afternoon once the battery is full.
        """
        seen_s, lit_s = [0.0] * 24, [0.0] * 24
        for tally in self._recent(now_s, 7 * 24):
            seen_s[tally.hour % 24] += tally.seen_s
            lit_s[tally.hour % 24] += tally.lit_s
        hours = [hour for hour in range(24) if seen_s[hour]]
        daylight = sum(cmath.rect(lit_s[hour] / seen_s[hour], math.tau * (hour + 0.5) / 24) for hour in hours)
        if len(hours) < 20 or abs(daylight) < 1:  # too little history, or polar day or night: trust the clock
            return DAY_S / 2
        return cmath.phase(daylight) % math.tau / math.tau * DAY_S

    def _recent(self, now_s: float, count: int) -> Iterator[Tally]:
        hour = int(now_s // HOUR_S)
        return filter(None, map(self.hours.get, range(hour - count, hour)))

    def _close(self) -> list[Tally]:
        if not self._seen_s:
            return []
        tally = self.hours[self._hour] = Tally(
            hour=self._hour, seen_s=self._seen_s, lit_s=self._lit_s, solar_j=self._solar_j, load_j=self._load_j
        )
        self._seen_s = self._lit_s = self._solar_j = self._load_j = 0.0
        while len(self.hours) > KEPT_HOURS:
            del self.hours[next(iter(self.hours))]
        return [tally]
