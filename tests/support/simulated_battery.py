"""A rig through weeks of weather, with imperfect sensors, reboots and suspends, beside the battery's true charge.

The true battery has what the gauge knows nothing of: hysteresis, slow polarisation, and losses that grow towards full.
"""

import math
import random
from bisect import bisect_left
from typing import NamedTuple

from sunfed.clock import Mark
from sunfed_agent.power.devices.driver import Sample
from sunfed_agent.power.gauge.persistence import GaugeFile
from sunfed_agent.power.gauge.tracker import BatteryTracker
from support.fake_devices import rig_settings

STEP_S = 150
DAY_STEPS = 86400 // STEP_S
OTHER_LOAD_W = 1.0
# Per cell: absorption volts, float volts, hysteresis volts, and ohms of 1 Ah. Then efficiency, and settling time.
CELLS = {
    "lifepo4": (3.55, 3.375, 0.012, 0.12, 0.992, 600),
    "nmc": (4.2, 4.19, 0.005, 0.15, 0.995, 600),
    "lead-acid": (2.4, 2.27, 0.0, 0.2, 0.93, 3600),
}


class Outcome(NamedTuple):
    worst_error: float  # of the best estimate, from an hour after the first full charge
    worst_overstatement: float  # of the lower bound; never above zero
    mean_slack: float  # the true charge less the lower bound
    known_share: float
    longest_without_full_days: float
    reboots: int


class TrueBattery:
    def __init__(self, chemistry, pack, charge):
        self.absorb_v, self.float_v, self._hysteresis_v, ohm_ah, self._efficiency, self._settle_s = CELLS[chemistry]
        self.pack, self.charge, self._ohm = pack, charge, ohm_ah / pack.capacity_ah
        self._volts, self._charges = zip(*pack.chemistry.curve, strict=True)
        self._memory_v, self._absorbed_s = 0.0, 0
        self.stage, self.volts, self.amps = "off", pack.nominal_v, 0.0

    def step(self, sun_w, load_w):
        """Return the watts that the controller converted."""
        capacity_ah, cells = self.pack.capacity_ah, self.pack.cells
        index = max(1, bisect_left(self._charges, self.charge))
        part = (self.charge - self._charges[index - 1]) / (self._charges[index] - self._charges[index - 1])
        rested_v = self._volts[index - 1] + part * (self._volts[index] - self._volts[index - 1])
        wanted_a, accepted_a = (sun_w - load_w) / self.volts, 4 * (1 - self.charge) * capacity_ah
        self.amps = min(wanted_a, accepted_a)
        target_v = math.copysign(self._hysteresis_v, self.amps) + self.amps * self._ohm
        self._memory_v += (target_v - self._memory_v) * STEP_S / self._settle_s
        cell_v = rested_v + self._memory_v + self.amps * (self._ohm + 0.015 / cells)
        if wanted_a > accepted_a:
            self._absorbed_s += STEP_S
            self.stage = "float" if self._absorbed_s > 3600 else "absorption"
            cell_v = self.float_v if self.stage == "float" else self.absorb_v
        elif self.stage != "float" or self.charge < 0.96:  # like a real one, it says float well into the evening
            self.stage, self._absorbed_s = "bulk" if sun_w else "off", 0
        self.volts = cell_v * cells
        kept = 1 if self.amps < 0 else self._efficiency - (0.1 * self.charge**4 if self._efficiency < 0.95 else 0)
        self.charge += (self.amps * kept / capacity_ah - 0.0007 / 24) * STEP_S / 3600
        return max(0.0, load_w + self.amps * self.volts) if sun_w else 0.0


def run(folder, chemistry, device, offset_a, seed, days=30, no_full_days=range(0), suspends=False):
    """`device` is "ina228" with a controller beside it, or a controller feeding the board from "battery" or
    "load-terminals". On `no_full_days` the sun never lifts the battery past 75%."""
    rng, shunt = random.Random(seed), device == "ina228"
    wiring = {"monitor": "ina228:/dev/i2c-7,shunt_mohm=10"} if shunt else {"board_on": device}
    settings = rig_settings(
        chemistry=chemistry,
        cells=3 if chemistry == "nmc" else None,
        controller="vedirect:/dev/ttyUSB0",
        other_load_w=OTHER_LOAD_W,
        **wiring,
    )
    battery = TrueBattery(chemistry, settings.battery(), 0.5)
    gain, meter_gain, volts_off = rng.uniform(0.995, 1.005), rng.uniform(0.9, 1.1), rng.uniform(-0.03, 0.03)
    yield_wh = 5000 + rng.random() * 10
    counted_ah = reboots = down_steps = asleep_steps = slept_s = 0
    errors, overs, full_day, first_full_s, longest_days = [], [], 0.0, math.inf, 0.0

    def mark(now_s):
        return Mark(boot_id=str(reboots), boot_s=0, wall_s=now_s, now_s=now_s)

    memory, rig = GaugeFile(folder, "test"), BatteryTracker(settings, 1.5 * STEP_S, mark(0), None)
    for step in range(1, days * DAY_STEPS):
        now_s, (day, hour) = step * STEP_S, divmod(step * 24 / DAY_STEPS, 24)
        if step == 1 or step % DAY_STEPS == 0:
            peak_w = rng.choice((12, 20, 30, 45, 60))
        sun_w = max(0.0, peak_w * math.sin((hour - 6) * math.pi / 12)) * rng.uniform(0.7, 1.2)
        awake = not (down_steps or asleep_steps)
        board_w = 5.5 + 9 * (battery.charge > 0.6 and 10 < hour < 14 and step % 20 < 8) if awake else 1.2
        if battery.charge < 0.08:  # keeps the node alive, since blackouts are not the subject
            sun_w = max(sun_w, 2 * board_w)
        if day in no_full_days and battery.charge > 0.75:
            sun_w = min(sun_w, board_w)
        converted_w = battery.step(sun_w, board_w + OTHER_LOAD_W)
        amps, volts = battery.amps * gain + offset_a, battery.volts + volts_off
        yield_wh, counted_ah = yield_wh + converted_w / 0.97 * STEP_S / 3600, counted_ah + amps * STEP_S / 3600
        if battery.charge > 0.995:
            full_day, first_full_s = day + hour / 24, min(first_full_s, now_s)
        longest_days = max(longest_days, day + hour / 24 - full_day)

        if asleep_steps:
            asleep_steps, slept_s = asleep_steps - 1, slept_s + STEP_S
            continue
        if down_steps:
            if not (down_steps := down_steps - 1):
                memory = GaugeFile(folder, "test")
                rig = BatteryTracker(settings, 1.5 * STEP_S, mark(now_s), memory.load())
            continue
        terminals_a = board_w / volts if device == "load-terminals" else 0.0
        output_a = converted_w / volts * gain + offset_a - terminals_a
        samples = {
            "controller": Sample(
                round(volts, 2),
                round(output_a, 2),
                round(converted_w / 0.97),
                load_a=round(terminals_a, 1),
                stage=battery.stage,
                yield_wh=yield_wh // 10 * 10,
                yield_step_wh=10,
            )
        }
        if shunt:
            samples["monitor"] = Sample(volts, amps, counted_ah=counted_ah)
        rig.observe(now_s, samples, board_w * meter_gain, slept_s)
        reading, slept_s = rig.read(now_s), 0
        if reading.stored_j is not None:
            overs.append(reading.stored_j / reading.capacity_j - battery.charge)
            if now_s > first_full_s + 3600:
                errors.append(abs(overs[-1] + reading.doubt_j / reading.capacity_j))
        else:
            overs.append(None)
        if kept := rig.kept():
            memory.keep(kept, mark(now_s))
            if rng.random() < 1 / DAY_STEPS:  # about daily, and half of them without warning
                if rng.random() < 0.5:
                    memory.keep(kept, mark(now_s), closed=True)
                reboots, down_steps = reboots + 1, rng.randint(1, 3)
            elif suspends and battery.charge < 0.6 and rng.random() < 0.3:
                asleep_steps = rng.randint(12, 72)
    known = [over for over in overs if over is not None]
    slack = -sum(known) / len(known)
    return Outcome(max(errors, default=math.nan), max(known), slack, len(known) / len(overs), longest_days, reboots)
