"""How a station stands: whether its camera still delivers, and how full its disks are."""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sunfed.clock import EARLIEST_CREDIBLE_S
from sunfed.protocol.messages import StationStatus

FUTURE_NS = 60 * 10**9


def is_credible(at_ns: int) -> bool:
    """One time in the future would hide a dead camera, and one from before the clock was set condemn a live one."""
    now_ns, earliest_ns = time.time_ns(), EARLIEST_CREDIBLE_S * 10**9
    return now_ns < earliest_ns or earliest_ns <= at_ns < now_ns + FUTURE_NS


class Health:
    """The time of the last frame is kept as that of the file `mark`, since frames are deleted and agents restart.

    While no frame has come, `mark` is empty and has the time at which watching began.
    """

    def __init__(self, quiet_s: float, mark: Path) -> None:
        self._quiet_s, self._mark = quiet_s, mark

    def status(self, newest_ns: int | None, folders: Iterable[Path], fault: str) -> StationStatus:
        status, now_ns = StationStatus(fault=fault[:300]), time.time_ns()
        with suppress(OSError):
            marked = self._marked(newest_ns)
            age_s = max(0.0, (now_ns - marked.st_mtime_ns) / 1e9)
            status = status.changed(frame_age_s=age_s if marked.st_size else None, is_quiet=age_s > self._quiet_s)
        if disks := [shutil.disk_usage(folder) for folder in folders if folder.is_dir()]:
            fullest = min(disks, key=lambda disk: disk.free)
            status = status.changed(free_bytes=fullest.free, disk_bytes=fullest.total)
        return status

    def _marked(self, newest_ns: int | None) -> os.stat_result:
        if not self._mark.exists():
            self._mark.touch()
        marked = self._mark.stat()
        if not is_credible(marked.st_mtime_ns):  # the clock has been put right
            os.utime(self._mark, ns=(newest_ns or time.time_ns(),) * 2)
        if newest_ns and (not marked.st_size or newest_ns > marked.st_mtime_ns):
            self._mark.write_bytes(b"1")
            os.utime(self._mark, ns=(newest_ns, newest_ns))
        return self._mark.stat()
