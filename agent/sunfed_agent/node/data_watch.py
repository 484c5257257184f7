"""Notices that files have come or gone below a folder, by the times of its subfolders alone, which is cheap."""

import os
from contextlib import suppress

from sunfed.protocol.events import Reconfigured
from sunfed_agent.node.state import DataChanged

LOOK_S = 60.0
LONGEST_WAIT_LOOKS = 10  # a scan starts a worker, so it waits for a copy to end, but not for ever


class DataWatch:
    def __init__(self, root: str) -> None:
        self._root, self._waited = root, 0
        self._times = self._walk()

    def changes(self) -> list[Reconfigured]:
        if any(_changed_ns(folder) != time_ns for folder, time_ns in self._times.items()):
            self._times, self._waited = self._walk(), self._waited + 1
            if self._waited < LONGEST_WAIT_LOOKS:
                return []
        has_changed, self._waited = self._waited > 0, 0
        return [Reconfigured(DataChanged())] if has_changed else []

    def _walk(self) -> dict[str, int | None]:
        times, folders = {}, [(self._root, 0)]
        while folders:
            folder, depth = folders.pop()
            times[folder] = _changed_ns(folder)
            with suppress(OSError), os.scandir(folder) as entries:
                # train/ and a class in it may be links. Deeper ones are not data, and might lead in a circle.
                found = (it for it in entries if not it.name.startswith(".") and it.is_dir(follow_symlinks=depth < 2))
                folders += [(entry.path, depth + 1) for entry in found]
        return times


def _changed_ns(folder: str) -> int | None:
    try:
        return os.stat(folder).st_mtime_ns  # noqa: PTH116
    except OSError:
        return None
