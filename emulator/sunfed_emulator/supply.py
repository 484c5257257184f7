"""One node's power: sun, battery and load through time, with blackout and restart. It is also the node's sensor."""

import copy
from collections.abc import Iterator

from sunfed.units import DAY_S
from sunfed_agent.control.budget import SAMPLE_S
from sunfed_agent.power.sensor import Reading, Sensor
from sunfed_emulator.battery import Battery
from sunfed_emulator.solar import Sun

WARM_UP_DAYS = 1  # of history, so that 24-hour means exist on the first day


class Supply(Sensor):
    def __init__(self, sun: Sun, battery: Battery, base_load_w: float, restart_charge: float, mains: bool) -> None:
        self.sun, self.battery, self.base_load_w = sun, battery, base_load_w
        self._restart_charge, self._mains = restart_charge, mains
        self.now_s = 0.0
        self.on = True
        self.work_w = 0.0
        self.off_s = self.learning_j = 0.0
        self._meter = (0.0, 0.0, 0.0)  # the time, and the solar and load energy, at the last reading
        self._powers_w: tuple[float | None, float | None] = None, None

    def advance(self, to_s: float) -> None:
        sun, battery = self.sun, self.battery
        while self.now_s < to_s:
            step = int((self.now_s - sun.begin_s) // sun.step_s)
            until_s = min(to_s, sun.begin_s + (step + 1) * sun.step_s)
            solar_w, left_s = sun.power_w[step % len(sun.power_w)], until_s - self.now_s
            if self.on:
                on_s = left_s if self._mains else battery.run(solar_w, self.base_load_w + self.work_w, left_s)
                self.learning_j += self.work_w * on_s
                self.on, left_s = on_s == left_s, left_s - on_s
            if not self.on:
                battery.run(solar_w, 0.0, left_s)
                self.off_s += left_s
            self.now_s = until_s

    def note_job(self, extra_w: float) -> None:
        self.work_w = extra_w

    def draw(self, energy_j: float) -> None:
        """Spend energy on learning in no time, as a burst on the radio does."""
        share = 1.0 if self._mains else self.battery.run(0.0, energy_j, 1.0)
        self.learning_j += energy_j * share
        self.on &= share == 1.0

    def restart(self) -> bool:
        """Switch the load on again if the battery has recovered."""
        self.on = self.on or self.battery.stored_j >= self._restart_charge * self.battery.capacity_j
        return self.on

    def read(self, now_s: float) -> Reading:
        self.advance(now_s)
        if self._mains:
            return Reading(None, None, None, None, mains=True)
        battery = self.battery
        then_s, solar_j, load_j = self._meter
        if (span_s := now_s - then_s) > 0:
            # A charge controller reports what it converts, not what the panel could give.
            self._meter = now_s, battery.harvested_j - battery.spilled_j, battery.served_j
            self._powers_w = max(0.0, self._meter[1] - solar_j) / span_s, (battery.served_j - load_j) / span_s
        return Reading(battery.stored_j, battery.capacity_j, *self._powers_w)

    def recall(self, now_s: float) -> Iterator[tuple[float, Reading]]:
        """What an idle twin of this node read over the day before."""
        if not any(self.sun.power_w):
            return
        twin = Supply(self.sun, copy.copy(self.battery), self.base_load_w, self._restart_charge, self._mains)
        twin.now_s = now_s - WARM_UP_DAYS * DAY_S
        twin._meter = twin.now_s, twin.battery.harvested_j - twin.battery.spilled_j, twin.battery.served_j
        for step in range(int(WARM_UP_DAYS * DAY_S / SAMPLE_S), -1, -1):
            reading = twin.read(now_s - step * SAMPLE_S)
            if twin.restart():
                yield twin.now_s, reading
