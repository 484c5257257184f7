"""The best estimate of the charge: a Kalman filter that also learns how the sensors are off.

Its state is the charge, the count's drift, and the offset of voltage from the chemistry's curve. A wrong count and a
wrong voltage look alike at first, and part as the charge moves along the curve. The bounds rely on none of this.
"""

import math
from dataclasses import dataclass

from sunfed.units import DAY_S, HOUR_S
from sunfed_agent.power.chemistry import Chemistry
from sunfed_agent.power.gauge.flow import Bounds

Vector = tuple[float, float, float]

# Standard deviations, each as a share of the limit that the bounds allow for.
DRIFT_SIGMA = 0.4  # of the error in current
OFFSET_SIGMA, CURVE_SIGMA = 0.3, 0.15  # of the voltage margin: the steady part, and the part that passes
FULL_SIGMA = 0.15  # of what a full battery may lack
COUNT_SIGMA = 0.05  # of the bounds' widening in one step
LOSS_SIGMA = 0.5  # of the usual loss in charging
FLOATING_SIGMA = 0.0003  # of the capacity, in an hour on float
START_SIGMA = 0.05  # of the capacity, for a charge that was saved without its doubt
UNKNOWN_SIGMA = math.sqrt(1 / 12)  # of a value that may be anywhere from 0 to 1
CURVE_MEMORY_S = 3 * HOUR_S  # samples closer than this share one error
SENSOR_MEMORY_S = 30 * DAY_S  # in which drift and offset may change by their whole sigma
LEAST_REACH = 0.02
LATE_LOSS = 0.2  # the share of charging loss that comes near full, rather than evenly


@dataclass(frozen=True)
class Learned:
    drift_per_day: float = 0.0  # the count less the truth, in shares of the capacity
    offset_v: float = 0.0  # of a cell
    covariance: tuple[Vector, Vector, Vector] | None = None  # of charge, drift and offset


class Estimate:
    def __init__(self, chemistry: Chemistry, most_drift_per_day: float, charge: float, learned: Learned) -> None:
        self._chemistry = chemistry
        self.charge, self._drift, self._offset_v = charge, learned.drift_per_day, learned.offset_v
        self._priors = (DRIFT_SIGMA * most_drift_per_day) ** 2, (OFFSET_SIGMA * chemistry.margin_v) ** 2
        fresh = (START_SIGMA**2, 0.0, 0.0), (0.0, self._priors[0], 0.0), (0.0, 0.0, self._priors[1])
        self._covariance = [list(row) for row in learned.covariance or fresh]

    def learned(self) -> Learned:
        charge, drift, offset = ((a, b, c) for a, b, c in self._covariance)
        return Learned(self._drift, self._offset_v, (charge, drift, offset))

    def restart(self, charge: float, sigma: float) -> None:
        """Take the charge from elsewhere, and keep what is known of the sensors."""
        self.charge, covariance = charge, self._covariance
        covariance[0], covariance[1][0], covariance[2][0] = [sigma**2, 0.0, 0.0], 0.0, 0.0

    def confine(self, low: float, high: float) -> None:
        """An estimate that has left the bounds is that much less sure, and gives way to them if they say more."""
        inside = min(high, max(low, self.charge))
        self._covariance[0][0] += (inside - self.charge) ** 2
        self.charge = inside
        if self._covariance[0][0] > (sigma := UNKNOWN_SIGMA * (high - low)) ** 2:
            self.restart((low + high) / 2, sigma)

    def count(self, span_s: float, net: Bounds, drifts: bool) -> None:
        """`net` is in shares of the capacity. It `drifts` if it comes from the usual sensors."""
        covariance, days = self._covariance, span_s / DAY_S if drifts else 0.0
        loss, stored = 1 - self._chemistry.efficiency[1], max(0.0, net.best)
        lateness = 1 - LATE_LOSS + LATE_LOSS * 4 * self.charge**3  # its mean over a whole charge is 1
        self.charge += net.best - stored * loss * lateness - days * self._drift
        covariance[0] = [own - days * drift for own, drift in zip(covariance[0], covariance[1], strict=True)]
        for row in covariance:
            row[0] -= days * row[1]
        covariance[0][0] += stored * (LOSS_SIGMA * loss) ** 2 + (COUNT_SIGMA * min(1.0, net.high - net.low)) ** 2
        covariance[1][1] += self._priors[0] * min(1.0, span_s / SENSOR_MEMORY_S)
        covariance[2][2] += self._priors[1] * min(1.0, span_s / SENSOR_MEMORY_S)

    def hear_volts(self, span_s: float, cell_v: float, sag_v: float) -> None:
        """`cell_v` is under a settled discharge, which pulls it down by at most `sag_v`."""
        chemistry, charge = self._chemistry, min(1.0, max(0.0, self.charge))
        # The slope is taken across the doubt, so that a kink in the curve cannot pass for precision.
        reach = math.sqrt(max(LEAST_REACH**2, 3 * self._covariance[0][0]))
        low, high = max(0.0, charge - reach), min(1.0, charge + reach)
        low_v, expected_v, high_v = map(chemistry.volts_at, (low, charge, high))
        slope_v = (high_v - low_v) / (high - low)
        bend_v = low_v + slope_v * (charge - low) - expected_v
        variance = (CURVE_SIGMA * chemistry.margin_v) ** 2 + (sag_v / 3) ** 2 + bend_v**2
        surprise_v = cell_v + sag_v * 2 / 3 - expected_v - self._offset_v
        self._update(slope_v, 1.0, surprise_v, variance * max(1.0, CURVE_MEMORY_S / span_s))

    def hear_full(self, span_s: float, at_rest: bool) -> None:
        """A battery `at_rest` takes no current, so whatever is counted then is drift."""
        if not at_rest:  # the last of a charge must not pass for drift
            self._covariance[0][0] += (FULL_SIGMA * (1 - self._chemistry.least_when_full)) ** 2
        self._update(1.0, 0.0, 1 - self.charge, FLOATING_SIGMA**2 * max(1.0, HOUR_S / span_s))

    def _update(self, per_charge: float, per_offset: float, surprise: float, variance: float) -> None:
        shared = [row[0] * per_charge + row[2] * per_offset for row in self._covariance]
        total = shared[0] * per_charge + shared[2] * per_offset + variance
        self.charge += shared[0] * surprise / total
        self._drift += shared[1] * surprise / total
        self._offset_v += shared[2] * surprise / total
        for row, own in zip(self._covariance, shared, strict=True):
            for column, other in enumerate(shared):
                row[column] -= own * other / total
