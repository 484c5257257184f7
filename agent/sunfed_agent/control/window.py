"""When a node makes its next offer."""

import math

from sunfed.units import DAY_S, HOUR_S
from sunfed_agent.control.settings import BudgetSettings
from sunfed_agent.control.weather import Weather

OPEN_S = 3 * HOUR_S  # how long an offer stands


def next_opening_s(settings: BudgetSettings, weather: Weather, earliest_s: float) -> float:
    """The start of the first window that is still open at `earliest_s`."""
    if settings.window == "any":
        return earliest_s
    noon_s = weather.noon_s(earliest_s)
    return noon_s + DAY_S * (math.floor((earliest_s - OPEN_S - noon_s) / DAY_S) + 1)


def earliest_next_s(settings: BudgetSettings, opened_s: float, now_s: float, could_work: bool) -> float:
    """The time before which no offer may follow a turn that ends now."""
    if settings.window == "any":
        return now_s + (settings.pause_s if could_work else settings.rest_s)
    return max(now_s, opened_s + DAY_S / 2)
