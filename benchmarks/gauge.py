"""The gauge against a simulated battery's true charge: `python benchmarks/gauge.py [SEEDS]`.

"Offset alone" is worked out: what 10 mA adds to a plain count in the longest spell without a full charge.
Seeds 1 to 36 were used in design, so these start at 100.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import simulated_battery

CAPACITY_AH = 20
FIRST_SEED = 100


def main(seeds: int) -> None:
    print("chemistry  rig             worst error  runs <= 5  offset alone  overstatement  slack  slack, 20 days")
    for chemistry in simulated_battery.CELLS:
        for device in ("ina228", "load-terminals", "battery"):
            months, spells = [], []
            for seed in range(FIRST_SEED, FIRST_SEED + seeds):
                with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
                    months.append(simulated_battery.run(Path(first), chemistry, device, 0.01 * (-1) ** seed, seed))
                    offset_a = 0.018 if device == "ina228" else 0.04
                    spells.append(
                        simulated_battery.run(Path(second), chemistry, device, offset_a, seed, 24, range(3, 24), True)
                    )
            plain = max(month.longest_without_full_days for month in months) * 24 * 0.01 / CAPACITY_AH
            print(
                f"{chemistry:10} {device:15} {100 * max(month.worst_error for month in months):11.1f}"
                f"{sum(month.worst_error <= 0.05 for month in months):9}/{seeds}{100 * plain:14.1f}"
                f"{100 * max(run.worst_overstatement for run in months + spells):15.1f}"
                f"{100 * sum(month.mean_slack for month in months) / seeds:7.1f}"
                f"{100 * sum(spell.mean_slack for spell in spells) / seeds:16.1f}"
            )
    print("All in points of charge. Overstatement is the lower bound less the truth, and must never be above zero.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 6)
