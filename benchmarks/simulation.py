"""The real state machines under seeded schedules of faults: `python benchmarks/simulation.py [SCHEDULES] [PROCESSES]`.

Each schedule is hours of power cuts, bad links, full disks, clock steps and orders, and then a calm in which the fleet
must recover, or say why it cannot. Half have data like the field's.
To look into one that fails, call `simulation.harness.chaos.play(seed)`.
"""

import logging
import sys
import time
from collections import Counter
from multiprocessing import Pool
from pathlib import Path

sys.path.pop(0)  # or this file would pass for the package of the same name
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from simulation.harness.chaos import play
from simulation.harness.disks import Violation
from simulation.harness.planted import BUGS

logging.disable(logging.ERROR)


def run(seed: int) -> tuple[Counter[str], float]:
    began_s = time.process_time()
    try:
        counts = play(seed)
    except Exception as error:
        print(f"seed {seed}: {error!r}", flush=True)
        counts = Counter(["FAILED"])
    return counts, time.process_time() - began_s


def hunt(bug: str) -> str:
    with BUGS[bug].plant():
        for seed in range(1000):
            try:
                play(seed)
            except Violation as violation:
                return f"caught in schedule {seed + 1}: {violation}"
    return "NOT CAUGHT"


def main(schedules: int = 1000, processes: int | None = None) -> int:
    with Pool(processes) as pool:
        results = pool.map(run, range(schedules), chunksize=10)
        hunts = pool.map(hunt, BUGS)
    counts = sum((counts for counts, _ in results), Counter())
    failed = counts.pop("FAILED", 0)
    print(f"{schedules} schedules, {failed} failed, {sum(cpu_s for _, cpu_s in results) / schedules:.2f} CPU s each")
    for name, count in sorted(counts.items()):
        print(f"  {name:<24}{count:>9,}")
    for bug, outcome in zip(BUGS, hunts, strict=True):
        print(f"Planted, {bug}: {outcome}")
    return bool(failed or "NOT CAUGHT" in hunts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
