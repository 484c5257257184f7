"""What flowed while nobody was looking: during a suspend, with a sensor unplugged, or between two runs."""

from dataclasses import dataclass
from typing import NamedTuple

from sunfed.units import HOUR_S
from sunfed_agent.power.chemistry import Pack
from sunfed_agent.power.devices.driver import Sample
from sunfed_agent.power.gauge.flow import CONTROLLER_GAIN, CONVERSION, LOAD_DOUBT, MONITOR_GAIN, MOST_C_RATE, Bounds

LEAST_CONVERSION = 0.92
FASTEST_C_RATE = 0.5  # bounds the sun that no counter saw


@dataclass
class Gap:
    """The time since the last usable sample, and the load's energy in that time."""

    span_s: float = 0.0
    load_wh: float = 0.0
    most_load_wh: float = 0.0
    restart: bool = False  # its length rests on the wall clock, so no counter may raise the lower bound

    def add(self, span_s: float, load_w: float, most_load_w: float) -> None:
        self.span_s += span_s
        self.load_wh += load_w * span_s / HOUR_S
        self.most_load_wh += (1 + LOAD_DOUBT) * most_load_w * span_s / HOUR_S

    def least_ah(self, pack: Pack) -> float:
        """The net charge, had there been no sun."""
        return -self.most_load_wh / (pack.cells * pack.chemistry.cut_off_v)


class Yield:
    """Follows a total yield. It moves in coarse steps, so what one gap cannot prove is kept for the next."""

    def __init__(self, total_wh: float | None) -> None:
        self.total_wh = total_wh
        self._credited_wh: float | None = None  # the most that the true total can have been when last accounted for

    def follow(self, sample: Sample | None, seen_wh: float) -> None:
        """Account for sun that was counted as it came."""
        self.total_wh = total_wh = sample.yield_wh if sample else None
        if total_wh is None or not (sample and sample.yield_step_wh):
            self._credited_wh = None
            return
        most_wh = total_wh + sample.yield_step_wh
        seen_wh *= 1 + CONTROLLER_GAIN
        self._credited_wh = min(most_wh, max(total_wh, (self._credited_wh or most_wh) + seen_wh))

    def claim(self, sample: Sample | None, limit_wh: float) -> Bounds | None:
        """The yield since `follow`, if the counter can be believed."""
        before_wh, credited_wh = self.total_wh, self._credited_wh
        self.follow(sample, 0.0)
        if before_wh is None or self.total_wh is None or not (sample and sample.yield_step_wh):
            return None
        rise_wh, step_wh = self.total_wh - before_wh, sample.yield_step_wh
        if not 0 <= rise_wh <= limit_wh + step_wh:
            self._credited_wh = self.total_wh + step_wh
            return None
        least_wh = max(0.0, self.total_wh - (before_wh + step_wh if credited_wh is None else credited_wh))
        return Bounds(least_wh, rise_wh, rise_wh + step_wh)


class Crossing(NamedTuple):
    net_ah: Bounds
    solar_wh: float | None


def cross(gap: Gap, pack: Pack, yield_wh: Bounds | None, counted_ah: float | None, offset_a: float) -> Crossing:
    """`counted_ah` is a monitor's own count across the gap. Without it, the sun's yield stands against the load."""
    chemistry, hours = pack.chemistry, gap.span_s / HOUR_S
    most_in_ah = yield_wh.high / pack.nominal_v if yield_wh else FASTEST_C_RATE * pack.capacity_ah * hours
    if counted_ah is not None and abs(counted_ah) <= MOST_C_RATE * pack.capacity_ah * hours:
        error_ah = offset_a * hours + MONITOR_GAIN * abs(counted_ah)
        # A monitor that takes itself for full zeroes its count, which no yield explains.
        if counted_ah <= most_in_ah:
            cycled_ah = (1 - chemistry.efficiency[0]) * gap.least_ah(pack)  # the load may have passed in and out
            solar_wh = max(0.0, counted_ah * pack.nominal_v + gap.load_wh)
            return Crossing(
                Bounds(counted_ah - error_ah + cycled_ah, counted_ah, counted_ah + error_ah),
                solar_wh if solar_wh > LOAD_DOUBT * gap.load_wh else 0.0,
            )
    solar_wh = CONVERSION * yield_wh.best if yield_wh else 0.0
    proven_wh = LEAST_CONVERSION * yield_wh.low if yield_wh and not gap.restart else 0.0
    least_in_ah = proven_wh / (pack.cells * chemistry.charged_v)
    best_ah = (solar_wh - gap.load_wh) / (pack.cells * chemistry.curve[len(chemistry.curve) // 2][0])
    # The gauge takes charging losses from the net, but here the sun may have gone in before the load came out.
    low_ah = chemistry.efficiency[0] * least_in_ah + gap.least_ah(pack)
    low_ah = max(low_ah, low_ah / chemistry.efficiency[0])
    return Crossing(Bounds(low_ah, best_ah, most_in_ah), solar_wh if yield_wh else None)
