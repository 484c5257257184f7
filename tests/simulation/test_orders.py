"""The operator pauses, stops, rolls back and revokes."""

import pytest

from simulation.harness.world import World, contributors, is_working, steps, work_of
from sunfed.protocol.events import Reconfigured
from sunfed.protocol.history import Turn
from sunfed.protocol.jobs import Failed
from sunfed.units import DAY_S, HOUR_S


def spent_j(world):
    return sum(node.learning_j for node in world.nodes.values())


@pytest.mark.parametrize("coordinator_is_down", [False, True])
def test_stopping_ends_running_work_and_all_spending(coordinator_is_down):
    world = World(nodes=2)
    world.until(lambda: all(map(is_working, world.nodes.values())))
    if coordinator_is_down:
        world.hub.kill(back_in_s=2)
        world.hub.online = False
        world.after(3, lambda: world.hub.set_online(True))
    world.order(mode="stopped")
    world.run(10)
    assert not any(node.job for node in world.nodes.values())
    before_j = spent_j(world)
    world.run(DAY_S)
    assert spent_j(world) == before_j
    first, *_, last = world.nodes["n0"].rows(Turn)
    assert (first.reason, last.reason) == ("refused: the trial is stopped", "the trial is stopped")
    assert 0 <= first.energy_j < 100


def test_pausing_lets_the_open_round_finish_and_resuming_goes_on():
    world = World(nodes=2)
    world.until(lambda: is_working(world.nodes["n0"]))
    world.order(mode="paused")
    world.run(5 * HOUR_S)
    assert [row.updates for row in world.rounds] == [2]
    world.order(mode="running")
    world.until(lambda: len(world.rounds) == 2, within_s=1200)


def test_new_settings_reach_the_nodes():
    world = World(nodes=2)
    world.close_rounds(1)
    world.trial = world.trial.changed(recipe=world.trial.recipe.changed(learning_rate=0.5))
    world.hub.hear(Reconfigured(world.trial))
    world.close_rounds(1)
    assert [job.recipe.learning_rate for job in world.nodes["n1"].jobs if work_of(job) == "train"] == [0.02, 0.5]


def test_a_rollback_restores_the_model_everywhere_and_is_carried_out_once():
    world = World(nodes=2)
    world.close_rounds(2)
    good = world.hub.progress.adopted.weights.model
    world.close_rounds(2)
    world.until(lambda: is_working(world.nodes["n0"]))
    world.order(rollbacks=(2,), mode="paused")
    world.run(HOUR_S)
    assert world.hub.progress.adopted.weights.model == world.hub.progress.trained.model == good
    assert {node.machine.deployed.model for node in world.nodes.values()} == {good}
    assert "rolled back to the model of round 2" in world.rounds[-1].note
    assert not contributors(world, since_round=4)
    world.order(mode="running")
    world.hub.reboot()
    world.close_rounds(1)
    assert len(steps(world, "roll back")) == 1
    assert world.hub.progress.adopted.round == 6


def test_a_rollback_counts_after_the_orders_were_begun_again():
    world = World(nodes=1)
    world.close_rounds(3)
    for rollbacks in [(2,), (), (2,), (), (1,)]:
        world.order(rollbacks=rollbacks, mode="paused")
        world.run(10)
    assert [job.round for job in steps(world, "roll back")] == [2, 1]


def test_a_rollback_to_a_model_with_fewer_classes_learns_the_rest_again():
    world = World("generations", nodes=1, trial={"course": {"min_gain": 1}})
    world.until(lambda: world.resting)
    before = len(world.rounds)
    world.add().boot()
    world.until(lambda: "c2" in world.hub.progress.adopted.weights.classes)
    world.order(rollbacks=(before,))
    world.run(10)
    assert "c2" not in world.hub.progress.adopted.weights.classes
    world.until(lambda: "c2" in world.hub.progress.adopted.weights.classes)


def test_a_rollback_past_the_kept_models_changes_nothing():
    world = World(nodes=1)
    world.close_rounds(6)
    world.order(rollbacks=(1,))
    world.close_rounds(1)
    assert "no model of round 1 or before is kept" in world.rounds[-1].note


def test_a_rollback_gets_past_a_step_that_keeps_failing():
    world = World(nodes=1)
    world.close_rounds(2)
    world.hub.failures += [Failed(reason="no memory")] * 3
    world.until(lambda: not world.hub.failures)
    assert world.hub.machine.failure.reason == "no memory"
    world.order(rollbacks=(1,))
    world.until(lambda: len(world.rounds) == 3, within_s=10)
    assert world.hub.progress.adopted.round == 1


@pytest.mark.parametrize("when", ["the head trains", "a generation is new"])
def test_revoking_a_node_removes_its_statistics(when):
    world = World("generations")
    if when == "the head trains":
        world.until(lambda: is_working(world.nodes["n0"], "head"))
    else:
        world.until(lambda: steps(world, "train") and not world.hub.progress.head)
    assert "c3" in world.hub.progress.adopted.weights.classes
    world.order(revoked=("n2",))
    rounds = world.hub.machine.state.round
    world.run(60)
    world.until(lambda: world.resting)
    assert world.audit.head_counts() == {"c0": 100, "c1": 200, "c2": 100}
    assert set(world.hub.progress.adopted.weights.classes) == {"c0", "c1", "c2"}
    assert any("the statistics of n2 were removed" in row.note for row in world.rounds)
    assert "n2" not in contributors(world, "head", rounds) | contributors(world, "check", rounds)


def test_a_rollback_does_not_bring_a_revoked_node_back():
    world = World("generations", nodes=2, trial={"course": {"min_gain": 1}})
    world.close_rounds(2)
    world.order(revoked=("n1",))
    world.close_rounds(2)
    world.order(rollbacks=(2,))
    world.run(10)
    assert steps(world, "roll back")
    assert set(world.hub.progress.adopted.weights.classes) == {"c0", "c1"}


def test_the_staged_course_goes_on_without_a_dark_class_and_gives_its_holder_a_turn_when_it_is_back():
    world = World("generations", nodes=2, trial={"course": {"min_gain": 1}})
    dark = world.nodes["n1"]
    world.until(lambda: is_working(dark, "head"))
    dark.kill(back_in_s=2 * DAY_S)
    world.until(lambda: world.resting, within_s=6 * HOUR_S)
    assert steps(world, "head")
    assert all([it.node for it in (*job.parts, *job.others)] == ["n0", "n1"] for job in steps(world, "head"))
    assert "c2" in world.hub.progress.adopted.weights.classes and contributors(world, "head") == {"n0"}
    world.run(2 * DAY_S)
    world.until(lambda: world.resting)
    assert sum(part.node == "n1" for job in steps(world, "head") for part in job.parts) >= 2
