"""What each kind of cell can be relied on for. Voltages are per cell.

Rested voltages, cut-offs and charging temperatures follow Libre Solar's BMS and charge controller firmware, and a
common AGM table. Margins, efficiencies and resistances are our own cautious assumptions.
"""

from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import NamedTuple

Curve = tuple[tuple[float, float], ...]  # (rested volts, state of charge), both rising


class Chemistry(NamedTuple):
    curve: Curve
    nominal_v: float
    cells_at_12_v: int | None
    possible_v: tuple[float, float]
    cut_off_v: float  # where controllers commonly drop the load
    float_v: float  # held here with little current, a cell that a charger calls full is full
    charged_v: float  # held here with little current, it is full whatever anything says
    least_when_full: float
    margin_v: float  # meter error, hysteresis and the spread between makes
    rests_on_float: bool  # it then takes no current
    settle_s: float  # of discharge, until voltage no longer remembers the last charge
    ohm_ah: float  # the most resistance, with polarisation, of a cell of 1 Ah
    efficiency: tuple[float, float]  # of charging: the least, and the usual
    leak_per_day: float  # the most self-discharge, with a BMS's own draw
    working_c: tuple[float, float]  # below this range it takes no charge, and above it work would harm it

    def charge_at(self, volts: float) -> float:
        """The state of charge of a rested cell."""
        index = bisect_right(self.curve, (volts, 1.0))
        if not 0 < index < len(self.curve):
            return float(index > 0)
        (below_v, below), (above_v, above) = self.curve[index - 1 : index + 1]
        return below + (above - below) * (volts - below_v) / (above_v - below_v)

    def volts_at(self, charge: float) -> float:
        """The voltage of a rested cell."""
        index = bisect_left(self.curve, charge, 1, len(self.curve) - 1, key=itemgetter(1))
        (below_v, below), (above_v, above) = self.curve[index - 1 : index + 1]
        return below_v + (above_v - below_v) * (charge - below) / (above - below)


def _lithium(*volts: float) -> Curve:
    return tuple(zip(volts, (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1), strict=True))


def even_curve(volts: tuple[float, ...], cells: int) -> Curve:
    """From a whole battery's volts at evenly spaced charges, empty to full."""
    return tuple((value / cells, index / (len(volts) - 1)) for index, value in enumerate(volts))


CHEMISTRIES = {
    "lifepo4": Chemistry(
        _lithium(2.833, 3.132, 3.177, 3.213, 3.240, 3.262, 3.265, 3.271, 3.283, 3.304, 3.309, 3.314, 3.392),
        nominal_v=3.2,
        cells_at_12_v=4,
        possible_v=(2.0, 3.8),
        cut_off_v=3.0,
        float_v=3.36,
        charged_v=3.5,
        least_when_full=0.97,
        margin_v=0.035,
        rests_on_float=True,
        settle_s=1800,
        ohm_ah=0.3,
        efficiency=(0.98, 0.995),
        leak_per_day=0.002,
        working_c=(5, 45),
    ),
    "nmc": Chemistry(
        _lithium(2.800, 3.588, 3.684, 3.726, 3.764, 3.803, 3.838, 3.883, 3.962, 4.026, 4.089, 4.135, 4.198),
        nominal_v=3.7,
        cells_at_12_v=None,  # three and four are both sold as 12 V
        possible_v=(2.5, 4.35),
        cut_off_v=3.3,
        float_v=4.17,
        charged_v=4.17,
        least_when_full=0.95,
        margin_v=0.04,
        rests_on_float=True,
        settle_s=1800,
        ohm_ah=0.4,
        efficiency=(0.98, 0.995),
        leak_per_day=0.002,
        working_c=(5, 45),
    ),
    "lead-acid": Chemistry(
        even_curve((11.4, 11.6, 11.7, 11.8, 12.0, 12.1, 12.2, 12.3, 12.5, 12.6, 12.7), cells=6),
        nominal_v=2.0,
        cells_at_12_v=6,
        possible_v=(1.5, 2.75),
        cut_off_v=1.92,
        float_v=2.2,
        charged_v=2.35,
        least_when_full=0.93,
        margin_v=0.04,
        rests_on_float=False,
        settle_s=4 * 3600,
        ohm_ah=0.5,
        efficiency=(0.8, 0.9),
        leak_per_day=0.004,
        working_c=(-10, 45),
    ),
}


class Pack(NamedTuple):
    chemistry: Chemistry
    cells: int
    capacity_wh: float

    @property
    def nominal_v(self) -> float:
        return self.cells * self.chemistry.nominal_v

    @property
    def capacity_ah(self) -> float:
        return self.capacity_wh / self.nominal_v
