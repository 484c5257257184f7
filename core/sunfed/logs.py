"""The services' log: one line for each record, with its priority where journald reads it."""

import logging
import os
import time
from collections import Counter

from sunfed.formatting import printable

_PRIORITIES = {"CRITICAL": 2, "ERROR": 3, "WARNING": 4, "INFO": 6}  # of sd-daemon(3)
# How many complaints of one kind are logged in a period: about one subject, such as a peer, and in all.
PERIOD_S, OF_ONE_SUBJECT, OF_ONE_KIND = 600, 5, 200


class _Thinning(logging.Filter):
    """One peer can neither fill the disk with complaints nor hide those about the others."""

    def __init__(self) -> None:
        super().__init__()
        self._since_s = time.monotonic()
        self._counts: Counter[object] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if time.monotonic() - self._since_s > PERIOD_S:
            self._since_s, self._counts = time.monotonic(), Counter()
        kind = record.pathname, record.lineno
        subject = kind, str(record.args[:1] if isinstance(record.args, tuple) else "")
        if self._counts[subject] >= OF_ONE_SUBJECT or self._counts[kind] >= OF_ONE_KIND:
            return False
        self._counts.update((kind, subject))
        if self._counts[subject] == OF_ONE_SUBJECT or self._counts[kind] == OF_ONE_KIND:
            record.msg = f"{record.msg} (more like this are left out for up to {PERIOD_S // 60} minutes)"
        return True


class _Lines(logging.Formatter):
    def __init__(self, journal: bool) -> None:
        super().__init__("%(message)s" if journal else "%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        line = printable(super().format(record))  # a peer's line break would start an entry of its own
        return f"<{_PRIORITIES.get(record.levelname, 7)}>{line}" if self._journal else line


def log_to_stderr() -> None:
    handler, stream = logging.StreamHandler(), os.fstat(2)
    # The variable is inherited by programs whose output goes elsewhere, so systemd.exec(5) has them compare.
    handler.setFormatter(_Lines(os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"))
    handler.addFilter(_Thinning())
    logging.basicConfig(handlers=[handler])
    for package in ("sunfed", "sunfed_agent", "sunfed_coordinator"):
        logging.getLogger(package).setLevel(logging.INFO)
