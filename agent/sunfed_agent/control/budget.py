"""How much a node may spend on learning now."""

from typing import NamedTuple

from sunfed.methods import BudgetSettings
from sunfed.units import HOUR_S, WH_J
from sunfed_agent.control import threshold
from sunfed_agent.control.weather import Weather
from sunfed_agent.power.sensor import Reading

UNLIMITED_J = 1e15  # finite, so that it can be sent and divided by


class Margin(NamedTuple):
    energy_j: float
    threshold_j: float | None = None
    reason: str = ""


def margin(settings: BudgetSettings, reading: Reading, weather: Weather, now_s: float) -> Margin:
    stored_j, capacity_j = reading.stored_j, reading.capacity_j
    if settings.rule == "never":
        return Margin(0.0, reason="this node is set never to train")
    if reading.mains:
        return Margin(UNLIMITED_J)
    if settings.rule == "mains":
        return Margin(0.0, reason="this method needs mains power")
    if stored_j is None or capacity_j is None:
        return Margin(0.0, reason="the battery's charge is unknown")
    if settings.rule == "always":
        return Margin(UNLIMITED_J)
    if settings.rule == "stored":
        return Margin(stored_j, 0.0, "the battery is empty")
    means_w = weather.day_means_w(now_s)
    if means_w is None:
        return Margin(0.0, reason="sun and load have not been measured yet")
    return _above_threshold(stored_j, capacity_j, *means_w)


def _above_threshold(stored_j: float, capacity_j: float, solar_w: float, load_w: float) -> Margin:
    # Any threshold past the capacity forbids training alike, and this one is finite.
    threshold_j = min(capacity_j, threshold.threshold_j(capacity_j, solar_w, load_w))
    margin_j = threshold.margin_j(stored_j, threshold_j)
    if margin_j > 0:
        return Margin(margin_j, threshold_j)
    full_h = threshold.time_to_full_s(capacity_j, stored_j, solar_w, load_w) / HOUR_S
    outlook = f"full in {full_h:.0f} h" if full_h < 1000 else f"{solar_w:.1f} W of sun against {load_w:.1f} W of load"
    return Margin(
        margin_j, threshold_j, f"{stored_j / WH_J:.0f} Wh stored, {threshold_j / WH_J:.0f} Wh needed; {outlook}"
    )
