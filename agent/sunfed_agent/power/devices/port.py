"""Keeps one device open through unplugging, silence and suspend."""

import contextlib
import errno
import math
import os
import termios
import time

from sunfed_agent.power.devices import Device
from sunfed_agent.power.devices.driver import Driver, Sample

WAIT_STEP_S = 0.02
_FAILURES = (OSError, termios.error)  # pyserial lets the second through
_REMEDIES = {
    errno.EACCES: "Add the user to the device's group: dialout for serial ports, i2c for I2C",
    errno.EAGAIN: "Another program holds the port: stop it, or the agent, first",
}


class Port:
    def __init__(self, device: Device, stale_s: float) -> None:
        self.device, self._open = device, device.driver()
        self.stale_s = max(stale_s, 3 * self._open.period_s)
        self.opened_s = self._heard_s = self._asked_s = -math.inf
        self.failed = False  # an error, rather than silence
        self.problem, self.remedy = "", ""
        self._driver: Driver | None = None
        self._sample: Sample | None = None

    def poll(self, now_s: float) -> Sample | None:
        """Return the latest sample, the same object until there is a newer one, or None once it is stale."""
        if now_s - self._asked_s >= self._open.period_s:
            self._asked_s = now_s
            try:
                self._ask(now_s)
            except _FAILURES as error:
                self.close()
                number = getattr(error, "errno", None)
                cause = os.strerror(number) if number else str(error)
                self.failed, self.problem = True, f"{self.device} cannot be read ({cause})"
                self.remedy = _REMEDIES.get(number or 0, self._open.remedy)
        return self._sample if now_s - self._heard_s <= self.stale_s else None

    def wait(self) -> Sample | None:
        """Block until there is a sample, an error, or silence for as long as makes a sample stale."""
        until_s = time.monotonic() + self.stale_s
        while not (sample := self.poll(now_s := time.monotonic())) and not self.failed and now_s < until_s:
            time.sleep(WAIT_STEP_S)
        return sample

    def close(self) -> None:
        driver, self._driver = self._driver, None
        if driver:
            with contextlib.suppress(*_FAILURES):
                driver.close()

    def _ask(self, now_s: float) -> None:
        # A silent adapter may have been plugged in again, and what was buffered before a suspend is old.
        if now_s - max(self._heard_s, self.opened_s) > self.stale_s:
            self.close()
        if not self._driver:
            self._driver = self._open(self.device)
            self.problem, self.remedy = f"{self.device} sends nothing", self._open.remedy
            self.opened_s = now_s
        sample = self._driver.read(now_s)
        self.failed = False
        if sample:
            self._sample, self._heard_s = sample.checked(), now_s
