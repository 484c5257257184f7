"""Fleets in which some or all nodes have `privacy.epsilon`."""

import pytest

from sunfed.protocol.history import Contribution
from sunfed.storage.store import Store
from sunfed_coordinator.saved_model import load_state
from sunfed_emulator.fleet.simulation import Fleet
from sunfed_emulator.run import emulate
from sunfed_emulator.scenario import load_scenario
from support import field_fleets

HEAD = ("course.head_steps=3", "course.patience=1")


@pytest.fixture
def stalls(monkeypatch):
    found, run = [], Fleet.run
    monkeypatch.setattr(Fleet, "run", lambda fleet, show: (run(fleet, show), found.append(fleet.coordinator.stall)))
    return found


def works(folder):
    found = {}
    for row in Store(folder).history(Contribution):
        found.setdefault(row.record.node, set()).add(row.record.work)
    return found


def test_a_private_fleet_learns_rests_and_repeats_from_its_seed(tmp_path, stalls):
    sites = field_fleets.by_class(0)
    first, second = (
        field_fleets.run(tmp_path / it, sites, "privacy.epsilon=8", f"days={days}") for it, days in (("a", 4), ("b", 1))
    )
    progress = load_state(tmp_path / "a" / "run").progress
    assert first.truth > 0.75 and progress.stage == "rest" and stalls == ["", ""] and not first.faults
    assert progress.adopted.weights == load_state(tmp_path / "b" / "run").progress.adopted.weights
    assert first.scores.overall == second.scores.overall
    assert first.scores.overall.low < first.truth < first.scores.overall.high
    assert all(it == {"statistics", "check"} for it in works(tmp_path / "a" / "run").values())


def test_the_head_trains_on_the_others_and_keeps_the_private_nodes_classes(tmp_path, stalls):
    private = "fleet.private=[true, true, false, false, false]"
    outcome = field_fleets.run(tmp_path / "a", field_fleets.by_class(0), "privacy.epsilon=8", private, *HEAD)
    assert ["head" in it for _, it in sorted(works(tmp_path / "a" / "run").items())] == [False] * 2 + [True] * 3
    assert load_state(tmp_path / "a" / "run").progress.stage == "rest" and stalls == [""] and not outcome.faults
    assert outcome.truth > 0.8 and min(outcome.recalls.values()) > 0.4


def test_fine_tuning_goes_on_without_a_private_node_that_has_a_third_of_the_data(tmp_path, stalls):
    (tmp_path / "defaults.toml").touch()
    task = ["task.name=support.clusters_task:task", "task.dirichlet=100", "compute.threads=1", "fleet.start_charge=1"]
    course = ["course.min_gain=0", "course.point_wh=1e9", "course.head_steps=2", "course.patience=1", "days=1"]
    recipe = ["recipe.learning_rate=0.02", "recipe.prune=0", "recipe.epochs=1", "solar.cloudiness=0"]
    fleet = ["fleet.nodes=3", "privacy.epsilon=8", "fleet.private=[true, false, false]", "solar.start=06-01"]
    scenario = load_scenario(str(tmp_path / "defaults.toml"), [*task, *course, *recipe, *fleet])
    emulate(scenario, tmp_path / "run", report=False)
    progress = load_state(tmp_path / "run").progress
    assert progress.adopted.backbone.model != progress.earlier[0].backbone.model
    assert progress.stage == "rest" and stalls == [""]
    assert sorted(works(tmp_path / "run").items())[0][1] <= {"statistics", "check"}


def test_a_model_from_scratch_gets_nothing_of_a_private_fleet_which_says_why(tmp_path, stalls):
    field_fleets.run(tmp_path / "a", field_fleets.mixed(0, 2), "privacy.epsilon=4", "days=1", pretrained=False)
    assert not works(tmp_path / "a" / "run") and "its privacy budget does not cover the work" in stalls[0]
    assert "its privacy budget covers no gradients" in (tmp_path / "a" / "run" / "turns.csv").read_text()
