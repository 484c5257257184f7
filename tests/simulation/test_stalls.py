"""A fleet that cannot learn stops spending and says why. One that can does not cry stall, and leaves no data unused."""

import pytest

from simulation.harness import recovery
from simulation.harness.world import COURSES, World, contributors, is_working, steps, work_of
from sunfed.protocol.jobs import Failed
from sunfed.protocol.messages import Invitation
from sunfed.units import DAY_S, HOUR_S

NO_TUNING = {"course": {"min_gain": 1}}


@pytest.mark.parametrize("course", COURSES)
@pytest.mark.parametrize("hindrance", recovery.HINDRANCES)
def test_a_stall_is_named_costs_nothing_and_ends_with_its_cause(course, hindrance):
    world = World(course, nodes=1)
    world.close_rounds(4)
    recovery.stalls_and_resumes(world, hindrance)


@pytest.mark.parametrize(
    ("course", "data", "fault", "words"),
    [
        ("scratch", {"a": 7, "b": 7}, "", "n0: too few samples"),
        ("generations", {"a": 15, "b": 40}, "", "n0: too few samples"),
        ("generations", {"a": 100, "b": 100}, "dead", "n0: its data seems faulty"),
    ],
)
def test_a_fleet_of_one_that_has_nothing_to_teach_says_so_within_hours(course, data, fault, words):
    world = World(course, nodes=1)
    worker = world.nodes["n0"].worker
    worker.data, worker.fault = data, fault
    world.until(lambda: words in world.hub.machine.stall, within_s=3 * HOUR_S)
    world.run(DAY_S)
    assert words in world.hub.machine.stall and sum(map(bool, map(work_of, world.nodes["n0"].jobs))) == bool(fault)


def test_a_stall_is_known_again_minutes_after_a_restart():
    world = World("scratch", nodes=1)
    world.nodes["n0"].worker.data = {"a": 7}
    world.until(lambda: world.hub.machine.stall)
    world.hub.reboot()
    world.until(lambda: "too few samples" in world.hub.machine.stall, within_s=600)


def test_a_step_that_keeps_failing_at_the_coordinator_is_not_blamed_on_the_nodes():
    world = World(nodes=1)
    world.close_rounds(1)
    world.hub.failures += [Failed(reason="no memory")] * 100
    world.until(lambda: world.hub.machine.stall, within_s=3 * HOUR_S)
    assert "no memory" in world.hub.machine.stall and "n0" not in world.hub.machine.stall


def never_stalls(world, duration_s):
    end_s = world.now_s + duration_s
    world.until(lambda: world.hub.machine.stall or world.now_s >= end_s, within_s=2 * duration_s)
    return not world.hub.machine.stall


@pytest.mark.parametrize("state", ["at rest", "at rest and dark", "paused"])
def test_a_fleet_with_nothing_to_do_claims_no_stall(state):
    world = World("generations", nodes=1)
    world.until(lambda: steps(world, "head") if state == "paused" else world.resting)
    if state == "paused":
        world.order(mode="paused")
    elif state == "at rest and dark":
        world.nodes["n0"].kill()
    assert never_stalls(world, 4 * DAY_S)


def test_training_that_takes_four_days_is_no_stall():
    world = World(nodes=1, trial={"round": {"deadline_s": 6 * DAY_S}})
    world.nodes["n0"].slowness, world.nodes["n0"].hunger = 1800, 0.001
    assert never_stalls(world, 4 * DAY_S) and is_working(world.nodes["n0"])


def test_a_node_that_lacks_the_bytes_to_fine_tune_but_trains_the_head_is_no_stall():
    world = World("generations", nodes=1, inputs=20_000, budget={"pause_s": 4 * HOUR_S}, trial=NO_TUNING)
    world.until(lambda: steps(world, "check"))
    allowance = world.nodes["n0"].machine.resources.allowance
    allowance.paced_bytes = allowance.spare_bytes = lambda _now_s: 4000
    assert never_stalls(world, DAY_S) and len(steps(world, "head")) >= 2
    assert "no-bytes" in {sent.message.code for sent in world.sent if sent.message.kind == "offer"}


@pytest.mark.parametrize("course", COURSES[1:])
def test_nodes_that_wake_hours_apart_each_have_a_full_turn(course):
    world = World(course, nodes=4, boot=False)
    world.hub.boot()
    for node, late_h in zip(world.nodes.values(), (0, 1, 5, 25), strict=True):
        node.worker.data = {"a": 100, "b": 100}
        world.after(late_h * HOUR_S, node.boot)
    world.run(24 * HOUR_S)
    assert world.resting and "n3" not in contributors(world, "check")
    world.run(12 * HOUR_S)
    assert world.resting and not recovery.unfinished(world)


def test_a_node_that_missed_many_rounds_has_its_turn_within_days_of_being_well():
    world = World("scratch", nodes=2)
    node = world.nodes["n1"]
    mend = recovery.HINDRANCES["failing work"][0](node)
    world.until(lambda: world.resting)
    world.hub.machine.roster.amend("n1", misses=12)
    mend()
    world.until(lambda: world.audit.steps["n1"], within_s=5 * DAY_S)


def test_a_node_with_too_few_samples_for_any_work_is_never_invited():
    world = World("scratch", nodes=2)
    world.nodes["n1"].worker.data = {"c0": 9}
    world.until(lambda: world.resting)
    assert not [it for it in world.messages(Invitation, receiver="n1") if it.work]


@pytest.mark.parametrize("course", COURSES[1:])
def test_a_large_fleet_does_not_rest_before_every_node_has_had_a_turn(course):
    world = World(course, nodes=14, trial=NO_TUNING)
    for index, node in enumerate(world.nodes.values()):
        node.worker.data = dict.fromkeys("ab", 40 if index < 7 else 400)
    world.until(lambda: steps(world, "rest"))
    assert all(world.audit.steps[name] for name in world.nodes)
    assert len(steps(world, "train" if course == "scratch" else "head")[0].parts) == 5
