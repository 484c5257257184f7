"""Why a battery must not be worked now, whatever its charge."""

from sunfed_agent.power.chemistry import Pack
from sunfed_agent.power.gauge.flow import Samples

# A hold ends only this far inside its limit, so that it does not flutter.
HYSTERESIS_C, HYSTERESIS_CELL_V = 3.0, 0.08


class SafetyLimits:
    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self.cold = self._hot = self._flat = False
        self.reason = ""
        self.warmth_c: float | None = None  # above the least temperature for charging

    def update(self, samples: Samples, volts: float) -> None:
        chemistry, heard = self._pack.chemistry, [sample for sample in samples.values() if sample]
        probes = [sample.battery_c for sample in heard if sample.battery_c is not None]
        # Electronics run warmer than the battery beside them, so they can prove cold but not heat.
        coolest = probes or [sample.case_c for sample in heard if sample.case_c is not None]
        least_c, most_c = chemistry.working_c
        self.warmth_c = min(coolest) - least_c if coolest else None
        self.cold = bool(coolest) and min(coolest) < least_c + (HYSTERESIS_C if self.cold else 0.0)
        self._hot = bool(probes) and max(probes) > most_c - HYSTERESIS_C * self._hot
        self._flat = volts / self._pack.cells < chemistry.cut_off_v + HYSTERESIS_CELL_V * self._flat
        if self.cold:
            self.reason = f"the battery is too cold to recharge ({min(coolest):.0f} °C)"
        elif self._hot:
            self.reason = f"the battery is too hot ({max(probes):.0f} °C)"
        elif self._flat:
            self.reason = f"the battery is close to its cut-off ({volts:.1f} V)"
        else:
            self.reason = next((sample.fault for sample in heard if sample.fault), "")
