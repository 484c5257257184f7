"""The head follows the nodes' statistics through orders, faults and changes of generation."""

import pytest

from simulation.harness import recovery
from simulation.harness.stand_ins import SENSOR_FAULTS
from simulation.harness.world import World, steps
from sunfed.protocol.messages import Offer
from sunfed.tensors import head
from sunfed.units import DAY_S, HOUR_S
from sunfed_coordinator.aggregation import check_step

NO_TUNING = {"course": {"min_gain": 1}}


def alike(course="generations", nodes=3, trial=NO_TUNING, **settings):
    world = World(course, nodes, trial=trial, **settings)
    for node in world.nodes.values():
        node.worker.data = dict.fromkeys("abc", 100)
    return world


def finish(world):
    world.run(60)
    world.until(lambda: world.resting and not recovery.unfinished(world), within_s=4 * DAY_S)


@pytest.fixture
def reject_candidates(monkeypatch):
    return lambda: monkeypatch.setattr(check_step, "_difference", lambda *_: check_step.Difference(-0.5, 0.0))


@pytest.mark.parametrize("fault", SENSOR_FAULTS)
def test_a_faulty_node_that_reports_first_is_outvoted_later(fault):
    world = alike(nodes=4, boot=False)
    world.nodes["n0"].worker.fault = fault
    for index, station in enumerate(world.stations):
        world.after(2 * HOUR_S * (index > 1), station.boot)
    world.run(3 * HOUR_S)
    finish(world)
    assert world.audit.head_counts() == dict.fromkeys("abc", 300) and "Check its" in world.hub.machine.roster.fault(
        "n0"
    )


def test_a_node_that_is_let_back_in_while_it_is_taken_out_counts_once():
    world = World("generations", nodes=2, trial=NO_TUNING)
    world.until(lambda: world.resting)
    offer = world.messages(Offer, "n1")[-1].changed(classes=("c1", "c2"))
    world.order(revoked=("n1",))
    world.order(revoked=())
    world.inject("n1", world.hub.name, offer)
    finish(world)
    assert world.audit.head_counts() == {"c0": 100, "c1": 200, "c2": 100}


def test_what_a_revoked_node_taught_does_not_come_back_when_a_new_backbone_is_given_up():
    world = alike(trial={})
    world.until(lambda: steps(world, "train") and not world.hub.progress.head)
    old = world.hub.progress.adopted
    world.nodes["n1"].die()
    world.order(revoked=("n2",))
    world.until(lambda: any("given up" in job.note for job in steps(world, "give up")), within_s=3 * DAY_S)
    world.until(lambda: world.hub.progress.adopted.weights != old.weights)
    adopted = world.hub.progress.adopted
    assert adopted.backbone == old.backbone and head.OUT_WEIGHT not in world.hub.worker.read(adopted.weights.exact)
    assert world.audit.head_counts() == dict.fromkeys("abc", 200)


def test_a_new_backbone_does_not_wait_for_a_retired_node():
    world = World("generations", nodes=2)
    world.until(lambda: steps(world, "train") and not world.hub.progress.head)
    world.order(retired=("n1",))
    world.until(lambda: world.resting, within_s=6 * HOUR_S)
    assert world.audit.head_counts() == {"c0": 100, "c1": 200, "c2": 100}


def test_a_rollback_to_a_backbone_whose_statistics_are_gone_keeps_its_model_and_its_classes(monkeypatch):
    def two_blocks_gain(_job, progress, *_):
        is_new, trial = not progress.generation_is_adopted, progress.tuning
        return check_step.Difference(0.5 if is_new and trial.setting == 0 and trial.blocks < 2 else 0, 0)

    monkeypatch.setattr(check_step, "_difference", two_blocks_gain)
    world = World("generations", nodes=2, trial={"round": {"keep_models": 100}})
    world.until(lambda: world.resting)
    first, holding = world.hub.progress.earlier[0], world.hub.machine.roster.holdings["n1"]
    assert first.backbone.model not in (world.hub.progress.generation, holding.earlier[0])
    world.nodes["n1"].kill()
    world.order(rollbacks=(first.round,))
    world.run(DAY_S)
    assert world.hub.progress.adopted.weights.model == first.weights.model
    world.nodes["n1"].boot()
    finish(world)


def test_a_new_class_stays_in_the_head_when_the_candidates_with_it_are_rejected(reject_candidates):
    world = World("generations", nodes=1, trial=NO_TUNING)
    world.until(lambda: world.resting)
    reject_candidates()
    world.add().boot()
    world.run(DAY_S)
    assert world.resting and world.audit.head_counts() == {"c0": 100, "c1": 200, "c2": 100}


@pytest.mark.parametrize("course", ["generations", "scratch"])
def test_a_lost_copy_of_what_a_node_sent_is_asked_for_again_and_blocks_nothing(course):
    world = World(course, nodes=2, trial=NO_TUNING)
    world.until(lambda: world.resting)
    hub = world.hub
    hub.disk.blobs.lose(hub.machine.roster.holdings["n1"].statistics or hub.progress.last_updates["n1"].blob)
    world.nodes["n1"].kill(back_in_s=DAY_S)
    world.nodes["n0"].worker.data["c0"] = 200
    world.run(DAY_S - 60)
    assert not hub.machine.failure and not hub.machine.roster.waiting("statistics")
    assert "c2" in hub.progress.adopted.weights.classes
    finish(world)


def mislabelled(course):
    """A fleet of two, in which only validation can show that n1 is faulty."""
    world = alike(course, nodes=2)
    world.nodes["n1"].worker.fault = "shifted"
    world.until(lambda: world.resting and world.hub.machine.roster.is_left_out("n1"))
    return world


def test_a_node_that_is_left_out_cannot_get_a_candidate_adopted():
    world = mislabelled("scratch")
    world.nodes["n0"].worker.data["a"] = 200
    world.until(lambda: world.hub.progress.candidate)
    adopted = world.hub.progress.adopted
    world.nodes["n0"].kill()
    world.run(DAY_S)
    assert world.hub.progress.adopted.weights == adopted.weights


@pytest.mark.parametrize("change", ["it gains a rare class", "those that outvoted it are revoked"])
def test_a_node_that_was_left_out_counts_again_when_the_grounds_have_changed(change):
    world = mislabelled("generations")
    worker = world.nodes["n1"].worker
    worker.fault = ""
    if change == "it gains a rare class":
        worker.data["rare"] = 3
    else:
        world.order(revoked=("n0",))
    finish(world)
    assert world.hub.machine.roster.holdings["n1"].counted == ("a", "b", "c")
