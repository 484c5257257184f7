"""The board's energy meter and temperature: from jtop while it works, and from hwmon otherwise."""

import logging
import math
import threading
import time
from pathlib import Path
from typing import NamedTuple

from sunfed_agent.power.jetson.hwmon import BoardSample, Hwmon
from sunfed_agent.power.jetson.jtop_reader import SOCKET, JtopError, JtopReader
from sunfed_agent.power.settings import PowerSettings

logger = logging.getLogger(__name__)

WORKING_POLL_S = 0.25
STALE_S = 30.0
SEARCH_AGAIN_S = 60.0
JTOP_REST_S = 3600.0  # after a failure: starting a Python for every job would only cost energy
COOLING_C = 10.0


class BoardState(NamedTuple):
    """Power and energy are those at the battery, estimated from the module's meter. None without a meter."""

    power_w: float | None = None
    energy_j: float | None = None  # since the start, while awake
    hold: str = ""


def battery_side_w(settings: PowerSettings, module_w: float) -> float:
    return module_w / settings.board_efficiency + settings.carrier_w


class Meter:
    """Sums the board's power. Its time must stand still during suspend."""

    def __init__(self, settings: PowerSettings) -> None:
        self._settings, self._root = settings, Path(settings.system_root)
        self._hwmon, self._searched_s = Hwmon(self._root), -math.inf
        self._jtop: JtopReader | None = None
        self._jtop_again_s = -math.inf
        self._lock = threading.Lock()
        self._power_w: float | None = None
        self._energy_j = self._summed_s = self._polled_s = 0.0
        self._hold = ""

    def poll(self, now_s: float, running: bool) -> None:
        if not running:
            self.close()
        module_w, junction_c = (self._from_jtop(now_s) if running else None) or self._from_hwmon(now_s)
        with self._lock:
            self._sum(now_s)
            self._power_w, self._polled_s = module_w and battery_side_w(self._settings, module_w), now_s
            hot = junction_c is not None and junction_c >= self._settings.hot_c - (COOLING_C if self._hold else 0)
            self._hold = f"the board is too hot ({junction_c:.0f} °C)" if hot else ""

    def state(self, now_s: float) -> BoardState:
        with self._lock:
            self._sum(now_s)
            if self._power_w is None or now_s - self._polled_s > STALE_S:
                return BoardState(hold=self._hold)
            return BoardState(self._power_w, self._energy_j, self._hold)

    def close(self) -> None:
        jtop, self._jtop = self._jtop, None
        if jtop:
            jtop.close()

    def _sum(self, now_s: float) -> None:
        self._energy_j += (self._power_w or 0) * max(0.0, now_s - self._summed_s)
        self._summed_s = max(now_s, self._summed_s)

    def _from_hwmon(self, now_s: float) -> BoardSample:
        sample = self._hwmon.read()
        if None in sample and now_s - self._searched_s >= SEARCH_AGAIN_S:  # its driver may load after the agent
            self._hwmon, self._searched_s = Hwmon(self._root), now_s
            return self._hwmon.read()
        return sample

    def _from_jtop(self, now_s: float) -> BoardSample | None:
        try:
            if not self._jtop and now_s >= self._jtop_again_s and (self._root / SOCKET).exists():
                self._jtop = JtopReader(self._settings.jtop_python, now_s)
            sample = self._jtop.read(now_s) if self._jtop else None
        except JtopError as error:
            logger.warning("jtop failed (%s), so hwmon meters the board for the next hour", error)
            self.close()
            self._jtop_again_s = now_s + JTOP_REST_S
            return None
        if sample and sample.junction_c is None:
            return sample._replace(junction_c=self._hwmon.read().junction_c)
        return sample


class Board:
    """Polls a meter on a thread: slowly while the board idles, quickly while it works."""

    def __init__(self, settings: PowerSettings) -> None:
        self._meter, self._idle_poll_s = Meter(settings), settings.poll_s
        self._working = self._closed = False
        self._changed = threading.Event()
        self._meter.poll(time.monotonic(), running=False)
        self._thread = threading.Thread(target=self._run, name="board", daemon=True)
        self._thread.start()

    def state(self) -> BoardState:
        return self._meter.state(time.monotonic())

    def set_working(self, running: bool) -> None:
        self._working = running
        self._changed.set()

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        self._thread.join(timeout=2)

    def _run(self) -> None:
        wait_s = self._idle_poll_s
        while not self._closed:
            changed = self._changed.wait(wait_s)
            self._changed.clear()
            self._meter.poll(time.monotonic(), self._working and not self._closed)
            # The sample at a job's end still shows the job, so another follows soon.
            wait_s = min(WORKING_POLL_S, self._idle_poll_s) if self._working or changed else self._idle_poll_s
        self._meter.close()
