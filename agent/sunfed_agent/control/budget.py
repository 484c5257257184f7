"""How much a node may spend on learning now."""

from collections.abc import Iterable
from typing import NamedTuple

from sunfed.units import HOUR_S, WH_J
from sunfed_agent.control import threshold, window
from sunfed_agent.control.settings import BudgetSettings
from sunfed_agent.control.weather import Tally, Weather
from sunfed_agent.power.sensor import Reading

SAMPLE_S = 600.0  # an idle node looks at its sensor this often
UNLIMITED_J = 1e15  # finite, so that it can be sent and divided by


class Margin(NamedTuple):
    energy_j: float
    threshold_j: float | None = None
    reason: str = ""
    spill_j: float = 0.0  # the part of it that is lost unless it is spent


class Nap(NamedTuple):
    duration_s: float
    reason: str


class Budget:
    """All that a node decides about energy and time of day."""

    def __init__(self, settings: BudgetSettings, tallies: Iterable[Tally]) -> None:
        self.settings, self.weather = settings, Weather(tallies)

    def remember(self, readings: Iterable[tuple[float, Reading]]) -> None:
        """Take in readings from before the first start."""
        if not self.weather.hours:
            for at_s, reading in readings:
                self.weather.add(reading, at_s)

    def observe(self, reading: Reading, now_s: float, work_w: float) -> list[Tally]:
        """Take in a reading, and the planned draw of learning since the one before. Return the hours to store."""
        return self.weather.add(reading, now_s)

    def margin(self, reading: Reading, now_s: float) -> Margin:
        return _margin(self.settings, reading, self.weather, now_s)

    def stop_reason(self, reading: Reading, now_s: float, overspent_j: float) -> str:
        """Say why running work must end now, if it must. `overspent_j` is what the meter shows beyond the plan."""
        return reading.hold

    def nap(self, reading: Reading, now_s: float) -> Nap | None:
        """Say whether to suspend now, and for how long."""
        return None

    def opening_s(self, earliest_s: float) -> float:
        return window.next_opening_s(self.settings, self.weather, earliest_s)

    def earliest_next_s(self, opened_s: float, now_s: float, could_work: bool) -> float:
        return window.earliest_next_s(self.settings, opened_s, now_s, could_work)


def _margin(settings: BudgetSettings, reading: Reading, weather: Weather, now_s: float) -> Margin:
    stored_j, capacity_j = reading.stored_j, reading.capacity_j
    if settings.rule == "never":
        return Margin(0.0, reason="this node is set never to train")
    if reading.hold:
        return Margin(0.0, reason=reading.hold)
    if reading.mains:
        return Margin(UNLIMITED_J, spill_j=UNLIMITED_J)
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
