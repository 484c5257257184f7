"""A board on mains: metered, and if wanted with a simulated battery that its measured watts drain."""

import math
from collections.abc import Iterator

from sunfed.units import DAY_S, HOUR_S, WH_J
from sunfed_agent.power.jetson.meter import Board
from sunfed_agent.power.sensor import Reading, Sensor
from sunfed_agent.power.settings import PowerSettings

RECALL_STEP_S = 600
RECALLED_DAYS = 3


class MeteredMains(Sensor):
    def __init__(self, settings: PowerSettings) -> None:
        self._board = Board(settings)

    def read(self, now_s: float) -> Reading:
        board = self._board.state()
        return Reading(None, None, None, None, mains=True, hold=board.hold, board_j=board.energy_j)

    def note_job(self, extra_w: float) -> None:
        self._board.set_working(extra_w > 0)

    def close(self) -> None:
        self._board.close()


class SimulatedBattery(MeteredMains):
    """Every day is the same half sine from 6:00 to 18:00. It starts afresh with each start of the agent."""

    def __init__(self, settings: PowerSettings, now_s: float) -> None:
        super().__init__(settings)
        self._settings, self._capacity_j = settings, settings.battery_wh * WH_J
        self._midnight_s = now_s - settings.start_hour * HOUR_S
        self._read_s, self._extra_w = now_s, 0.0
        board = self._board.state()
        stored_j, load_w = settings.start_charge * self._capacity_j, board.power_w or settings.base_load_w
        solar_w = self._sun_j(now_s + 1) - self._sun_j(now_s)
        self._last = Reading(stored_j, self._capacity_j, solar_w, load_w, board_j=board.energy_j)

    def read(self, now_s: float) -> Reading:
        board, last, span_s = self._board.state(), self._last, now_s - self._read_s
        if span_s > 0:
            if board.energy_j is None or last.board_j is None:
                load_j = (self._settings.base_load_w + self._extra_w) * span_s
            else:
                load_j = board.energy_j - last.board_j
            left_j = (last.stored_j or 0.0) - load_j
            # Like a controller, it converts only the sun for which there is room.
            solar_j = min(self._sun_j(now_s) - self._sun_j(self._read_s), self._capacity_j - left_j)
            stored_j = min(self._capacity_j, max(0.0, left_j + solar_j))
            self._last = Reading(stored_j, self._capacity_j, solar_j / span_s, load_j / span_s, board_j=board.energy_j)
            self._read_s = now_s
        return self._last._replace(hold=board.hold)

    def recall(self, now_s: float) -> Iterator[tuple[float, Reading]]:
        """The days before, so that a budget that needs a history can start at once."""
        for back_s in range(int(RECALLED_DAYS * DAY_S), -1, -RECALL_STEP_S):
            at_s = now_s - back_s
            solar_w = (self._sun_j(at_s) - self._sun_j(at_s - RECALL_STEP_S)) / RECALL_STEP_S
            yield at_s, self._last._replace(solar_w=solar_w, board_j=None)

    def note_job(self, extra_w: float) -> None:
        super().note_job(extra_w)
        self._extra_w = extra_w

    def _sun_j(self, at_s: float) -> float:
        """All the sun since the first midnight."""
        days, time_of_day = divmod((at_s - self._midnight_s) / DAY_S, 1)
        daylight = min(1.0, max(0.0, 2 * time_of_day - 0.5))
        return (self._settings.simulated_sun_wh or 0) * WH_J * (days + (1 - math.cos(math.pi * daylight)) / 2)
