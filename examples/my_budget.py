"""A budget of your own: train with whatever is stored above 60%, or above 80% after a dull day.

From this folder:  sunfed emulate energy-year --set budget.rule=my_budget:above_a_level
On a node, put  rule = "my_budget:above_a_level"  under [budget] in agent.toml.
"""

from sunfed import plugins
from sunfed.units import WH_J
from sunfed_agent.control.budget import Margin
from sunfed_agent.control.weather import Weather
from sunfed_agent.power.sensor import Reading


@plugins.budget()  # so that it can be named in `compare --methods` too
def above_a_level(reading: Reading, weather: Weather, now_s: float) -> Margin:
    """Return the joules that learning may spend now. This is called for most events, so keep it quick."""
    solar_w, load_w = weather.day_means_w(now_s) or (0.0, 1.0)
    level_j = (0.6 if solar_w >= load_w else 0.8) * reading.capacity_j
    reason = f"{reading.stored_j / WH_J:.0f} Wh stored, {level_j / WH_J:.0f} Wh kept"
    return Margin(reading.stored_j - level_j, level_j, reason)
