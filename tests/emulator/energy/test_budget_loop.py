"""The energy-only loop stands in for the node's machine, so the two must spend a battery alike."""

import pytest

from sunfed_emulator.run import emulate
from sunfed_emulator.scenario import load_scenario

# One node that trains in short jobs without a pause, and looks at its battery as often as the loop does.
EAGER = {
    "transport": "memory",
    "fleet": {"nodes": 1, "work_scale": 8000},
    "recipe": {"course": "fedavg", "epochs": 1, "batch": 64, "prune": 0, "int8": False, "distill": False},
    "round": {"gather_s": 1},
    "link": {"tail_j": 0},  # the loop sends no offers
}


def node_facts(folder, task, rule, days, solar):
    budget = {"rule": rule, "pause_s": 0, "rest_s": 600}
    settings = EAGER | {"task": {"name": task, "samples": 200}, "budget": budget, "days": days, "solar": solar}
    return emulate(load_scenario("demo", settings), folder / task, report=False)["by_node"]["node-1"]


@pytest.mark.parametrize("rule", ["forecast", "threshold"])
def test_it_trains_as_much_as_the_real_node(tmp_path, rule):
    real, loop = (node_facts(tmp_path, task, rule, 4, {"start": "10-15"}) for task in ("urban", "none"))
    assert 100 < real["learning_wh"] < 0.8 * loop["oracle_learning_wh"]  # so the budget is what limits it
    for key in ("learning_wh", "battery_cycles"):
        assert loop[key] == pytest.approx(real[key], rel=0.02)


def test_it_sleeps_as_much_as_the_real_node(tmp_path):
    winter = {"start": "12-01", "latitude_deg": 45}
    real, loop = (node_facts(tmp_path, task, "never", 10, winter) for task in ("urban", "none"))
    assert real["hours_slept"] > 24 and real["blackouts"] == loop["blackouts"] == 0
    for key in ("hours_slept", "naps", "battery_cycles"):
        assert loop[key] == pytest.approx(real[key], rel=0.02)
