"""Builds each node's hardware from a scenario: solar boards, or ECA-FL's city devices."""

import math
import random
from typing import NamedTuple, get_args

from sunfed.profile import Profile, Row, Work, load_profile
from sunfed.radio import Radio
from sunfed.records import seed_for
from sunfed.units import WH_J
from sunfed_emulator.battery import Battery
from sunfed_emulator.link import Wire
from sunfed_emulator.scenario import Scenario
from sunfed_emulator.solar import suns
from sunfed_emulator.supply import WARM_UP_DAYS, Supply

CITY_CLOCK_HZ = 1e9  # the paper gives computation no time, so any rate would do


class Device(NamedTuple):
    name: str
    supply: Supply
    wire: Wire
    profile: Profile


def city_profile(cycle_j: float, sample_cycles: float) -> Profile:
    """E_comp = κ·C·epochs·samples, ECA-FL's section 3.5.1."""
    costs = {"batch": 1, "sample_s": sample_cycles / CITY_CLOCK_HZ, "gmac_s": 0, "extra_w": cycle_j * CITY_CLOCK_HZ}
    rows = tuple(Row.model_validate(costs | {"work": work}) for work in get_args(Work))
    return Profile(version=1, board="ECA-FL's city devices", source="assumed", rows=rows)


def build_devices(scenario: Scenario) -> list[Device]:
    fleet, link, city = scenario.fleet, scenario.link, scenario.city
    profile = load_profile(fleet.profile).scaled(fleet.work_scale)
    devices = []
    for index, sun in enumerate(suns(scenario.solar, fleet.nodes, scenario.days, WARM_UP_DAYS, scenario.seed)):
        seed = seed_for(scenario.seed, "device", index)
        rng = random.Random(seed)
        radio = Radio(link.rate_bps * math.exp(rng.gauss(0, link.spread)), link.transmit_w, link.receive_w)
        capacity_j = fleet.battery_wh * WH_J
        if city:
            capacity_j = rng.uniform(*city.battery_j)
            radio = radio._replace(transmit_w=rng.uniform(*city.transmit_w), payload_bits=city.payload_bits)
            profile = city_profile(rng.uniform(*city.cycle_j), rng.uniform(*city.sample_cycles) * fleet.work_scale)
        battery = Battery(capacity_j, fleet.start_charge * capacity_j, fleet.efficiency)
        supply = Supply(sun, battery, fleet.base_load_w, fleet.restart_charge, scenario.budget.rule == "mains")
        name = f"node-{index + 1:0{len(str(fleet.nodes))}}"
        devices.append(Device(name, supply, Wire(radio, link.jitter, seed), profile))
    return devices
