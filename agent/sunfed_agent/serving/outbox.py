"""The agent's view of the frame log, which the serving child writes. A fault in it must not stop the agent."""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from sunfed.protocol.messages import Counts, Picture
from sunfed.storage.frame_log import FrameLog

logger = logging.getLogger(__name__)
T = TypeVar("T")


class FrameOutbox:
    def __init__(self, path: Path) -> None:
        self.path = path

    def counts_after(self, revision: int) -> Counts | None:
        return self._read(lambda log: log.counts_after(revision))

    def picture_after(self, number: int) -> tuple[int, Picture] | None:
        return self._read(lambda log: log.picture_after(number))

    def is_behind(self, model: str) -> bool:
        """Whether it holds frames that an earlier model judged."""
        return bool(self._read(lambda log: log.fact("model") not in (None, model)))

    def can_pick(self, noted: int) -> bool:
        return bool(self._read(lambda log: log.has_unasked() and not log.picture_after(noted)))

    def _read(self, read: Callable[[FrameLog], T]) -> T | None:
        if not self.path.exists():
            return None
        try:
            with closing(FrameLog(self.path)) as log:
                return read(log)
        except sqlite3.Error as error:
            logger.warning("%s cannot be read: %s", self.path, error)
            return None
