"""The coordinator's own labels, and classes that are renamed for the whole fleet."""

import pytest

from simulation.harness.world import World, steps
from sunfed.config.classes import ClassSettings
from sunfed.protocol.events import Reconfigured
from sunfed.protocol.messages import Offer
from sunfed.units import DAY_S, HOUR_S
from sunfed_coordinator.state.desk import Listing

SOON_S = 300
NO_TUNING = {"course": {"min_gain": 1}}


def label(world, **pictures):
    world.hub.worker.data = pictures
    world.hub.hear(Reconfigured(Listing(stamp=repr(pictures), labelled=sum(pictures.values()))))


def rename(world, **settings):
    world.trial = world.trial.changed(classes=ClassSettings(**settings))
    world.hub.hear(Reconfigured(world.trial))


def classes(world):
    adopted = world.hub.progress and world.hub.progress.adopted
    return set(adopted.weights.classes) if adopted else set()


def is_served(world):
    model = world.hub.progress.adopted.weights.model
    return all(node.machine.deployed and node.machine.deployed.model == model for node in world.nodes.values())


@pytest.fixture
def cameras():
    world = World("generations", nodes=2, boot=False)
    for node in world.nodes.values():
        node.worker.data = {}
    for station in world.stations:
        station.boot()
    world.run(HOUR_S)
    return world


def test_each_change_of_labels_reaches_every_node_within_minutes_and_then_the_fleet_rests(cameras):
    for pictures in {"fox": 3, "empty": 3}, {"fox": 2, "empty": 4, "owl": 1}, {"vixen": 2, "empty": 4}:
        label(cameras, **pictures)
        cameras.run(SOON_S)
        assert classes(cameras) == set(pictures) and is_served(cameras)
    cameras.run(4 * DAY_S)
    assert cameras.resting and not cameras.hub.machine.stall
    assert [(row.work, row.adopted) for row in cameras.rounds if row.invited or row.adopted] == [("labels", True)] * 3


def test_a_folder_that_is_away_takes_nothing_from_the_model_and_is_read_when_it_is_back(cameras):
    label(cameras, fox=3, empty=3)
    cameras.run(SOON_S)
    cameras.hub.worker.fault = "its disk is away"
    label(cameras, fox=3, empty=3, owl=3)
    cameras.run(HOUR_S)
    assert classes(cameras) == {"fox", "empty"} and cameras.hub.machine.roster.desk.fault.endswith("its disk is away")
    cameras.hub.worker.fault = ""
    cameras.run(2 * SOON_S)
    assert "owl" in classes(cameras) and not cameras.hub.machine.roster.desk.fault


def test_labels_are_not_lost_when_the_coordinator_loses_power_at_any_step(cameras):
    for jobs in range(1, 5):
        begun = len(cameras.hub.jobs)
        label(cameras, **(pictures := {"empty": 3, f"class-{jobs}": 3}))
        cameras.until(lambda: len(cameras.hub.jobs) >= begun + jobs)  # noqa: B023
        cameras.hub.reboot()
        label(cameras, **pictures)
        cameras.run(SOON_S)
        assert classes(cameras) == set(pictures) and is_served(cameras)


def test_new_labels_do_not_wait_for_a_round_that_waits_for_a_node():
    world = World("generations", nodes=1, trial=NO_TUNING)
    world.until(lambda: world.hub.machine.state.open)
    world.nodes["n0"].kill()
    label(world, owl=3, empty=3)
    world.run(SOON_S)
    assert world.hub.machine.state.open and classes(world) == {"owl", "empty"}


def test_a_class_of_the_desk_lasts_through_the_nodes_training_and_a_new_backbone():
    world = World("generations", nodes=2)
    label(world, owl=3, c0=3)
    world.until(lambda: world.resting and steps(world, "tune") and not world.hub.progress.tuning)
    assert classes(world) == {"owl", "c0", "c1", "c2"} and steps(world, "head")
    assert world.hub.machine.roster.desk.labels.generation == world.hub.progress.adopted.backbone.model


def test_the_dataset_that_nodes_share_out_is_not_learnt_twice():
    world = World("generations", nodes=2, trial=NO_TUNING)
    label(world, owl=3, c0=3)
    world.until(lambda: world.resting and "c1" in classes(world))
    offer = world.messages(Offer, "n0")[-1]
    world.nodes["n0"].kill()  # or its own next offer would take that back
    world.inject("n0", world.hub.name, offer.changed(is_shard=True))
    world.run(SOON_S)
    assert classes(world) == {"c0", "c1", "c2"} and "shards" in world.hub.machine.roster.desk.unused


@pytest.mark.parametrize("course", ["generations", "scratch", "papers"])
def test_classes_are_merged_and_dropped_even_while_their_nodes_are_dark(course):
    world = World(course, nodes=3, trial=NO_TUNING)
    world.until(lambda: classes(world) == {"c0", "c1", "c2", "c3"} and world.hub.progress.adopted.round)
    for node in world.nodes.values():
        node.kill()
    rename(world, rename={"c0": "fox", "c1": "fox"}, drop=["c3"])
    world.run(SOON_S)
    assert classes(world) == set(world.hub.machine.roster.classes) == {"fox", "c2"}
    rename(world)
    for node in world.nodes.values():
        node.boot()
    own = {"c0", "c1", "c2", "c3"}
    world.until(lambda: classes(world) >= own and set(world.hub.machine.roster.classes) == own)
    assert classes(world) - own == (set() if course == "generations" else {"fox"})  # a whole model never loses a row


@pytest.mark.parametrize("is_revoked", [True, False])
def test_a_new_backbone_that_nobody_is_left_to_judge_does_not_hold_up_the_desk(is_revoked):
    world = World("generations", nodes=3, boot=False)
    world.nodes["n2"].worker.data = {}
    for station in world.stations:
        station.boot()
    label(world, owl=3, c0=3)
    world.until(lambda: (it := world.hub.progress) and it.generation_is_new and it.candidate)
    for name in "n0", "n1":
        world.nodes.pop(name).kill()
    world.order(revoked=("n0", "n1") if is_revoked else ())
    begun = len(world.hub.jobs)
    label(world, owl=3, c0=3, hare=3)
    world.run(SOON_S if is_revoked else 3 * DAY_S)
    assert "hare" in classes(world) and is_served(world) and len(world.hub.jobs) - begun < 30


def test_the_first_model_reaches_the_nodes_if_classes_were_renamed_from_the_start():
    world = World("generations", nodes=1, boot=False, trial={"classes": {"rename": {"foxx": "fox"}}})
    world.nodes["n0"].worker.data = {}
    for station in world.stations:
        station.boot()
    label(world, fox=3, empty=3)
    world.run(HOUR_S)
    assert classes(world) == {"fox", "empty"} and is_served(world)
