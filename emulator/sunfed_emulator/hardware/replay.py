"""A sensor for trying out a real agent: it replays a trace, in real time, into an emulated battery."""

from collections.abc import Iterator

from sunfed.records import Record
from sunfed.units import HOUR_S, WH_J
from sunfed_agent.control.settings import BudgetSettings
from sunfed_agent.power.sensor import Reading, Sensor
from sunfed_agent.power.settings import PowerSettings
from sunfed_emulator.hardware.settings import FleetSettings
from sunfed_emulator.hardware.supply import Supply
from sunfed_emulator.solar import SolarSettings, suns
from sunfed_emulator.solar.sun import YEAR_DAYS


class ReplaySettings(Record):
    solar: SolarSettings


class Replay(Sensor):
    """Starts afresh with each start of the agent."""

    def __init__(self, power: PowerSettings, solar: SolarSettings, seed: int, now_s: float) -> None:
        fleet = FleetSettings(start_charge=power.start_charge)
        # A replay has no set end, so a trace that runs out begins again.
        (sun,) = suns(solar.changed(repeat=True), 1, YEAR_DAYS, fleet.warm_up_days, seed)
        start_s = power.start_hour * HOUR_S
        self._supply = Supply(sun, power.battery_wh * WH_J, power.base_load_w, fleet, BudgetSettings(), start_s)
        self._shift_s = start_s - now_s

    def read(self, now_s: float) -> Reading:
        self._supply.advance(now_s + self._shift_s)
        self._supply.restart()
        return self._supply.read(now_s + self._shift_s)

    def recall(self, now_s: float) -> Iterator[tuple[float, Reading]]:
        return ((at_s - self._shift_s, reading) for at_s, reading in self._supply.recall(now_s + self._shift_s))

    def note_job(self, extra_w: float) -> None:
        self._supply.note_job(extra_w)
