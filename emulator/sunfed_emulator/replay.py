"""A sensor for rehearsing a real agent: it replays a trace, in real time, into an emulated battery."""

from collections.abc import Iterator

from sunfed.records import Record
from sunfed.units import HOUR_S, WH_J
from sunfed_agent.power.sensor import Reading, Sensor
from sunfed_agent.power.settings import PowerSettings
from sunfed_emulator.battery import Battery
from sunfed_emulator.hardware import FleetSettings
from sunfed_emulator.solar import SolarSettings, suns
from sunfed_emulator.supply import WARM_UP_DAYS, Supply

REPLAYED_DAYS = 1


class ReplaySettings(Record):
    solar: SolarSettings


class Replay(Sensor):
    """Starts afresh with each start of the agent."""

    def __init__(self, power: PowerSettings, solar: SolarSettings, seed: int, now_s: float) -> None:
        (sun,) = suns(solar, 1, REPLAYED_DAYS, WARM_UP_DAYS, seed)
        capacity_j, defaults = power.battery_wh * WH_J, FleetSettings()
        battery = Battery(capacity_j, power.start_charge * capacity_j, defaults.efficiency)
        self._supply = Supply(sun, battery, power.base_load_w, defaults.restart_charge, mains=False)
        self._supply.now_s = power.start_hour * HOUR_S
        self._shift_s = self._supply.now_s - now_s

    def read(self, now_s: float) -> Reading:
        reading = self._supply.read(now_s + self._shift_s)
        self._supply.restart()
        return reading

    def recall(self, now_s: float) -> Iterator[tuple[float, Reading]]:
        return ((at_s - self._shift_s, reading) for at_s, reading in self._supply.recall(now_s + self._shift_s))

    def note_job(self, extra_w: float) -> None:
        self._supply.note_job(extra_w)
