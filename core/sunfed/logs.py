"""The services' log: one line for each record, with its priority where journald reads it."""

import logging
import os

from sunfed.words import printable

_PRIORITIES = {"CRITICAL": 2, "ERROR": 3, "WARNING": 4, "INFO": 6}  # of sd-daemon(3)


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
    logging.basicConfig(handlers=[handler])
    for package in ("sunfed", "sunfed_agent", "sunfed_coordinator"):
        logging.getLogger(package).setLevel(logging.INFO)
