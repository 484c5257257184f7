"""Looks at the coordinator's data folder, and tells the machine once a change has settled."""

import time
from collections.abc import Callable

from sunfed.protocol.events import Reconfigured
from sunfed_coordinator.desk.folder import DeskFolder
from sunfed_coordinator.state.desk import Listing

SETTLE_S, LONGEST_WAIT_S = 5.0, 120.0  # every new model goes to every node, so a spell of labelling makes few
LOOKING_SHARE = 0.005  # of a core: a folder too large for that is looked at less often


class DeskWatch:
    def __init__(self, folder: DeskFolder, now_s: Callable[[], float]) -> None:
        self._folder, self._now_s = folder, now_s
        self._told: Listing | None = None
        self._seen: Listing | None = None
        self._look_at_s = self._same_s = now_s()

    def changes(self) -> list[Reconfigured]:
        if (now_s := self._now_s()) < self._look_at_s:
            return []
        began_s, before = time.thread_time(), self._seen
        self._seen = self._folder.listing()
        self._look_at_s = now_s + max(SETTLE_S, (time.thread_time() - began_s) / LOOKING_SHARE)
        if self._seen == self._told:
            self._same_s = now_s
        elif not self._told or self._seen == before or now_s - self._same_s >= LONGEST_WAIT_S:
            self._told, self._same_s = self._seen, now_s
            return [Reconfigured(self._seen)]
        return []
