"""Works out, from one sample of each device, what flows into the battery and how far that may be wrong."""

from collections.abc import Mapping
from typing import NamedTuple

from sunfed_agent.power.chemistry import Pack
from sunfed_agent.power.devices import KINDS, Device
from sunfed_agent.power.devices.driver import Sample
from sunfed_agent.power.settings import PowerSettings

Samples = Mapping[str, Sample | None]  # by role, with None for a device that is not answering

# Assumed bounds on error. The gauge's lower bound holds as long as these do.
MONITOR_OFFSET_A, MONITOR_GAIN = 0.02, 0.01
CONTROLLER_OFFSET_A, CONTROLLER_GAIN = 0.05, 0.03
LOAD_DOUBT = 0.2  # of a load that is estimated rather than measured
CONVERSION = 0.96  # from the panel's watts to the battery's
MOST_C_RATE = 5.0
DARK_W, CLEARLY_CHARGING_W = 0.5, 3.0


class UnusableError(Exception):
    """The samples say nothing that can be believed about the battery. The text says why."""


class Bounds(NamedTuple):
    low: float
    best: float
    high: float


class Flow(NamedTuple):
    volts: float
    amps: Bounds  # into the battery
    solar_w: float | None  # at the battery
    load_w: float | None


def offset_a(settings: PowerSettings) -> float:
    return settings.offset_a or (MONITOR_OFFSET_A if settings.monitor else CONTROLLER_OFFSET_A)


def steady_error_a(settings: PowerSettings, pack: Pack) -> float:
    """The most that an idle node's count may be off."""
    estimated_w = settings.other_load_w + (settings.base_load_w if settings.board_on == "battery" else 0.0)
    return offset_a(settings) + (0.0 if settings.monitor else LOAD_DOUBT * estimated_w / pack.nominal_v)


def measured_sun_w(samples: Samples) -> float | None:
    controller, panel = samples.get("controller"), samples.get("panel")
    if controller and controller.solar_w is not None:
        return CONVERSION * controller.solar_w
    if panel and panel.battery_v is not None and panel.battery_a is not None:
        return CONVERSION * panel.battery_v * max(0.0, panel.battery_a)
    return None


def battery_terminals(settings: PowerSettings, pack: Pack, sample: Sample) -> tuple[float, float]:
    """The volts and amps of the device that the gauge counts from, if they can be this battery's."""
    volts, amps = sample.battery_v, sample.battery_a
    if settings.monitor and sample.stage is not None:
        raise UnusableError("power.monitor is a charge controller, which cannot see the load: name it power.controller")
    if not settings.monitor and sample.stage is None and _may_be_a_monitor(settings.devices()["controller"]):
        raise UnusableError("power.controller is no charge controller: if it is a monitor, name it power.monitor")
    if volts is None or amps is None:
        raise UnusableError(sample.fault or "the battery's voltage or current is not reported")
    if not pack.chemistry.possible_v[0] <= volts / pack.cells <= pack.chemistry.possible_v[1]:
        raise UnusableError(f"{volts:.1f} V does not fit {pack.cells} {settings.chemistry} cells: check power.cells")
    if abs(amps) > MOST_C_RATE * pack.capacity_ah:
        raise UnusableError(f"{amps:.0f} A does not fit a battery of {pack.capacity_wh:g} Wh: check the shunt's value")
    return volts, amps


def _may_be_a_monitor(device: Device) -> bool:
    return "monitor" in KINDS[device.kind].roles


def work_out(settings: PowerSettings, pack: Pack, sample: Sample, sun_w: float | None, board_w: float | None) -> Flow:
    """`sample` is the monitor's if there is one, else the controller's."""
    volts, amps = battery_terminals(settings, pack, sample)
    if settings.monitor:
        return _with_monitor(settings, volts, amps, sun_w, board_w)

    terminals_a = sample.load_a or 0.0
    seen = board_w is not None and terminals_a * volts >= board_w / 2  # the terminals may be feeding the board
    if settings.board_on == "load-terminals" and (seen or (board_w is None and terminals_a > 0)):
        board_w = 0.0
    if board_w is None:
        raise UnusableError("nothing measures the load: the board has no meter and is not on the load terminals")
    unseen_a, least_unseen_a = (board_w + settings.other_load_w) / volts, (0 if seen else board_w) / volts
    error_a = offset_a(settings) + CONTROLLER_GAIN * abs(amps)
    bounds = Bounds(
        amps - error_a - (1 + LOAD_DOUBT) * unseen_a,
        amps - unseen_a,
        amps + error_a - (1 - LOAD_DOUBT) * least_unseen_a,
    )
    return Flow(volts, bounds, sun_w, (terminals_a + unseen_a) * volts)


def _with_monitor(
    settings: PowerSettings, volts: float, amps: float, sun_w: float | None, board_w: float | None
) -> Flow:
    error_a, net_w = offset_a(settings) + MONITOR_GAIN * abs(amps), volts * amps
    bounds = Bounds(amps - error_a, amps, amps + error_a)
    if sun_w is not None:
        if sun_w < DARK_W and net_w > CLEARLY_CHARGING_W:
            raise UnusableError("the monitor shows charging without sun, so it may be reversed: run sunfed doctor")
        return Flow(volts, bounds, sun_w, max(0.0, sun_w - net_w))
    if board_w is None:
        return Flow(volts, bounds, None, None)
    load_w = board_w + settings.other_load_w
    if load_w + net_w <= LOAD_DOUBT * load_w:  # the estimate's own error must not pass for daylight
        return Flow(volts, bounds, 0.0, -net_w)
    return Flow(volts, bounds, load_w + net_w, load_w)
