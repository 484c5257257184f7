"""The energy paper's two fixed baselines to the letter: train whenever ΔE > 0, even if the round costs more than ΔE.

The presets of the same names train only when the round fits in ΔE.
"""

from sunfed import plugins
from sunfed_agent.control import threshold
from sunfed_agent.control.budget import UNLIMITED_J, Margin


def _gate(reading, weather, now_s) -> Margin:
    means_w = weather.day_means_w(now_s) or (0.0, 0.0)
    threshold_j = min(reading.capacity_j, threshold.threshold_j(reading.capacity_j, *means_w))
    return Margin(UNLIMITED_J if reading.stored_j > threshold_j else 0.0, threshold_j)


@plugins.budget(like="threshold-only")
def threshold_only(*state) -> Margin:
    return _gate(*state)


@plugins.budget(like="pruning-only")
def pruning_only(*state) -> Margin:
    return _gate(*state)
