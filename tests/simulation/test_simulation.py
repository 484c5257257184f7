"""Seeded schedules of every fault at once. benchmarks/simulation.py runs a thousand."""

import pytest

from simulation.harness.chaos import play
from simulation.harness.disks import Violation
from simulation.harness.planted import BUGS


@pytest.mark.parametrize("seed", range(48))
def test_the_invariants_hold_and_the_fleet_recovers(seed):
    counts = play(seed)
    assert counts["updates counted"] > 0


@pytest.mark.parametrize(
    "bug", ["a repeated update is stored again", "a turn's blobs are swept", "a stall is not reported"]
)
def test_a_planted_bug_is_caught(bug):
    """The benchmark also plants the ones that take dozens of schedules to show."""
    with BUGS[bug].plant(), pytest.raises(Violation, match=BUGS[bug].caught_by):
        for seed in range(36):
            play(seed)
