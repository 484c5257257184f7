"""A service's time: it counts suspend, never steps, and goes on across reboots."""

import time
from pathlib import Path

from sunfed.records import Record
from sunfed.units import DAY_S

CLOCK = "@clock"  # the owner of the mark in a store

# A longer gap is more likely a clock that was at 1970 when the mark was made.
LONGEST_CREDIBLE_OUTAGE_S = 366 * DAY_S
EARLIEST_CREDIBLE_S = 1735689600  # 2025
SMALLEST_SKIP_S = 900.0  # the sun is tallied by the hour, so less than this does no harm


class Mark(Record):
    """One instant by each clock, stored with every commit."""

    boot_id: str
    boot_s: float
    wall_s: float
    now_s: float
    zone_s: float | None = None  # the offset from UTC at the first start
    caught_up: bool = False  # in this boot


def _boot_s() -> float:
    # On Linux, time.monotonic stands still during suspend.
    return time.clock_gettime(time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic()


def _boot_id() -> str:
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if path.exists() else ""


def resume(last: Mark | None, boot_id: str, boot_s: float, wall_s: float, utc_offset_s: float) -> float:
    """Return the time now. It starts as local time, so a node knows roughly when noon is before it sees the sun."""
    if last is None:
        return wall_s + utc_offset_s
    if boot_id and boot_id == last.boot_id:
        return last.now_s + boot_s - last.boot_s
    outage_s = wall_s - last.wall_s
    if 0 <= outage_s <= LONGEST_CREDIBLE_OUTAGE_S:
        return last.now_s + outage_s
    return last.now_s + boot_s


class Clock:
    def __init__(self, last: Mark | None) -> None:
        self._boot_id, boot_s = _boot_id(), _boot_s()
        self._zone_s = time.localtime().tm_gmtoff if last is None or last.zone_s is None else last.zone_s
        self._caught_up = bool(last and last.caught_up and last.boot_id == self._boot_id != "")
        self._offset_s = resume(last, self._boot_id, boot_s, time.time(), self._zone_s) - boot_s

    def now_s(self) -> float:
        return _boot_s() + self._offset_s

    def behind_local_s(self) -> float:
        """How far the board's time zone has moved since the first start. Following it would shift the sun's record."""
        return time.localtime().tm_gmtoff - self._zone_s

    def mark(self) -> Mark:
        boot_s = _boot_s()
        times_s = {"boot_s": boot_s, "wall_s": time.time(), "now_s": boot_s + self._offset_s, "zone_s": self._zone_s}
        return Mark(boot_id=self._boot_id, caught_up=self._caught_up, **times_s)

    def catch_up(self) -> float:
        """Skip ahead to the wall clock's time of day, once in a boot, and return by how much. Then start afresh.

        A board with no clock battery cannot know how long it was off until the network sets its clock. Whole days
        are left out: only the time of day matters to the sun, and a clock that is wrong by a day then does no harm.
        """
        wall_s = time.time()
        behind_s = (wall_s + self._zone_s - self.now_s()) % DAY_S
        if self._caught_up or wall_s < EARLIEST_CREDIBLE_S or min(behind_s, DAY_S - behind_s) < SMALLEST_SKIP_S:
            return 0.0
        self._offset_s, self._caught_up = self._offset_s + behind_s, True
        return behind_s
