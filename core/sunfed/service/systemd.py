"""Tells systemd how a service is doing, by the datagrams of sd_notify(3). Without systemd it does nothing."""

import logging
import math
import os
import socket
import time

logger = logging.getLogger(__name__)


class Notifier:
    """Call `alive` from the service's own loop, and let that loop wait no longer than `interval_s`."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watchdog_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
        # A call just too early to count, followed by a full wait, still leaves half of the period.
        self.interval_s = watchdog_s / 4 if address and watchdog_s else math.inf
        self._alive_at_s = -math.inf

    def ready(self) -> None:
        self._send("READY=1")

    def status(self, text: str) -> None:
        """Set the line that `systemctl status` shows."""
        self._send(f"STATUS={' '.join(text.split())[:500]}")  # a line break would start another command

    def alive(self) -> None:
        now_s = time.monotonic()  # like systemd's watchdog, it stands still during suspend
        if self.interval_s < math.inf and now_s - self._alive_at_s >= self.interval_s:
            self._alive_at_s = now_s
            self._send("WATCHDOG=1")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def _send(self, line: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(5)
                channel.sendto(line.encode(errors="replace"), self._address)
        except OSError as error:
            logger.warning("Could not tell systemd %s: %s", line, error)
