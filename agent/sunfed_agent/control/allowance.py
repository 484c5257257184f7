"""The second budget: bytes. It holds over any 31 days, so it needs no calendar and fits every billing cycle."""

from sunfed.records import Record
from sunfed.units import DAY_S

KEPT_DAYS = 32  # today, and 31 whole days
# Estimates, on the high side, of what MQTT, TLS and TCP/IP add in both directions.
MESSAGE_BYTES = 150
PACKET_FACTOR = 1.06
KEEP_ALIVE_BYTES = 12_000_000  # a ping and its answer each minute
# Learning leaves this much for offers and reports, so that a node is still heard when it can no longer work.
UPKEEP_BYTES = 6_000_000


class Traffic(Record):
    by_day: tuple[tuple[int, int], ...] = ()  # (day, bytes)


class Allowance:
    def __init__(self, monthly_bytes: float, saved: Traffic) -> None:
        self.monthly_bytes = monthly_bytes
        self._by_day = dict(saved.by_day)
        self._step_bytes = round(min(monthly_bytes / 500, 1e6))
        self._prepaid_bytes = 0

    def add(self, size_bytes: int, now_s: float) -> Traffic | None:
        """Count a message, and return what to save. Bytes are booked ahead in steps, so a power cut loses none."""
        self._prepaid_bytes -= wire_bytes(size_bytes)
        if self._prepaid_bytes >= 0:
            return None
        today, booked_bytes = int(now_s // DAY_S), self._step_bytes - self._prepaid_bytes
        self._prepaid_bytes = self._step_bytes
        self._by_day = {day: used for day, used in self._by_day.items() if day > today - KEPT_DAYS}
        self._by_day[today] = self._by_day.get(today, 0) + booked_bytes
        return Traffic(by_day=tuple(self._by_day.items()))

    def used_bytes(self, now_s: float) -> int:
        first_day = now_s // DAY_S - KEPT_DAYS
        return sum(used for day, used in self._by_day.items() if day > first_day)

    def spare_bytes(self, now_s: float) -> int:
        """The payload that learning may still move; negative once it has moved too much."""
        left_bytes = self.monthly_bytes - KEEP_ALIVE_BYTES - UPKEEP_BYTES - self.used_bytes(now_s)
        return int(left_bytes / (PACKET_FACTOR + 0.01))  # the rest is for each chunk's request and headers


def wire_bytes(size_bytes: int) -> int:
    return round(size_bytes * PACKET_FACTOR) + MESSAGE_BYTES
