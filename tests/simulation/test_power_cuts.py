"""Either end loses power, its disk or its clock, and the trial goes on."""

import copy

import pytest

from simulation.harness.stations import EPOCH_S
from simulation.harness.world import CHUNK_BYTES, World, contributors, is_working, work_of
from sunfed.protocol.history import Contribution, Hour, Slept, Turn
from sunfed.protocol.messages import Chunk, Invitation, Offer, Receipt, Standby, Update
from sunfed.units import DAY_S, HOUR_S


def model_after(world, rounds):
    world.until(lambda: len(world.rounds) == rounds)
    return world.hub.progress.trained.model


@pytest.mark.parametrize("doing", ["downloading", "training", "uploading"])
def test_a_killed_node_resumes_and_repeats_no_finished_work(doing):
    world, unbroken = (World(nodes=1, inputs=2000) for _ in range(2))
    node = world.nodes["n0"]
    moments = {
        "downloading": lambda: len(world.messages(Chunk, receiver="n0")) > 40,
        "training": lambda: is_working(node),
        "uploading": lambda: len(world.messages(Chunk, sender="n0")) > 10,
    }
    world.until(moments[doing])
    node.kill(back_in_s=300)
    assert model_after(world, 1) == model_after(unbroken, 1)
    assert len(world.messages(Chunk)) <= len(unbroken.messages(Chunk)) + 4
    trained = [job for job in node.jobs if work_of(job) == "train"]
    # The worker knows its checkpoint by the job, so a resumed one must be the very same.
    assert trained == [trained[0]] * (2 if doing == "training" else 1)


def test_a_coordinator_killed_after_two_of_five_updates_makes_the_same_model():
    world, unbroken = World(nodes=5), World(nodes=5)
    for index, node in enumerate(world.nodes.values()):
        node.slowness = 2 - index / 5
    world.until(lambda: len(world.hub.rows(Contribution)) == 2)
    world.hub.kill(back_in_s=600)
    assert model_after(world, 1) == model_after(unbroken, 1)
    assert world.rounds[0].updates == 5


@pytest.mark.parametrize("victim", ["coordinator", "node"])
def test_a_cut_at_every_write_and_message_of_a_round_makes_the_same_model(victim):
    expected = model_after(World(nodes=1), 1)
    for operation in range(1, 100):
        world = World(nodes=1, boot=False)
        station = world.hub if victim == "coordinator" else world.nodes["n0"]
        station.disk.fuse = operation
        for each in world.stations:
            each.boot()
        world.until(lambda world=world: world.audit.receipts and world.rounds, within_s=HOUR_S)
        assert world.hub.progress.trained.model == expected
        if station.boots == 1 and station.host:
            break
    assert 20 < operation < 99


def test_the_trial_goes_on_after_the_broker_loses_everything():
    world = World()
    world.until(lambda: world.messages(Update))
    for station in world.stations:
        station.set_online(False)
    world.run(900)
    for station in world.stations:
        station.set_online(True)
    world.until(lambda: world.rounds, within_s=60)
    assert world.rounds[0].updates == 3


@pytest.mark.parametrize("victim", ["coordinator", "node"])
def test_the_trial_goes_on_after_one_end_gets_a_new_card(victim):
    world = World("generations", nodes=2)
    station = world.hub if victim == "coordinator" else world.nodes["n0"]
    world.until(lambda: contributors(world, "head"))
    station.kill(back_in_s=60)
    station.format()
    world.run(120)
    world.until(lambda: world.resting)
    assert world.audit.head_counts() == {"c0": 100, "c1": 200, "c2": 100}


@pytest.mark.parametrize("victim", ["coordinator", "node"])
def test_the_trial_goes_on_after_one_end_falls_back_to_an_older_copy_of_its_state(victim):
    world = World("generations", nodes=2)
    station = world.hub if victim == "coordinator" else world.nodes["n0"]
    world.until(lambda: contributors(world, "check"))
    state, files = dict(station.disk.state), dict(station.disk.blobs.files)
    audit = copy.deepcopy(world.audit, {id(world): world})
    world.until(lambda: is_working(world.nodes["n0"]))
    station.kill(back_in_s=60)
    station.disk.state, station.disk.blobs.files = state, files
    world.audit = audit if station is world.hub else world.audit
    world.run(120)
    world.until(lambda: world.resting)
    assert world.audit.head_counts() == {"c0": 100, "c1": 200, "c2": 100}


def test_a_coordinator_with_a_full_disk_answers_offers_and_promises_nothing():
    world = World(nodes=1)
    world.close_rounds(1)
    world.order(mode="paused")
    world.run(HOUR_S)
    world.hub.disk.full, since_s, rounds = True, world.now_s, len(world.rounds)
    world.order(mode="running")
    world.nodes["n0"].connect()
    world.run(2 * HOUR_S)
    assert world.hub.machine.state.round > rounds
    assert world.messages(Standby, since_s=since_s)
    assert not world.messages(Invitation | Receipt, since_s=since_s)
    world.hub.disk.full = False
    world.until(lambda: contributors(world, since_round=rounds))


def test_a_node_with_a_full_disk_keeps_offering_and_says_why_it_cannot_work():
    world = World(nodes=1)
    node = world.nodes["n0"]
    world.until(lambda: is_working(node))
    node.disk.full, since_s = True, world.now_s
    world.run(2 * HOUR_S)
    assert "No space left" in world.rounds[0].note
    assert world.messages(Offer, since_s=since_s)
    assert not world.messages(Update)
    node.disk.full = False
    world.until(lambda: contributors(world), within_s=3 * HOUR_S)


@pytest.mark.parametrize("harm", ["lost", "cut short", "garbled"])
def test_a_damaged_update_ends_the_turn_and_not_the_node(harm):
    world = World(nodes=1, inputs=200)
    blobs = world.nodes["n0"].disk.blobs
    world.until(lambda: world.messages(Update))
    digest = world.messages(Update)[0].blob.digest
    data = blobs.files[digest]
    blobs.lose(digest)
    if harm != "lost":
        blobs.files[digest] = data[: CHUNK_BYTES + 1] if harm == "cut short" else data[::-1]
    world.until(lambda: len(world.rounds) == 2, within_s=HOUR_S)
    assert "damaged" in world.rounds[0].note
    assert world.rounds[1].updates == 1


def test_a_twenty_day_blackout_and_then_brown_outs_during_start_up():
    world = World("generations", nodes=1)
    node = world.nodes["n0"]
    world.until(lambda: is_working(node, "statistics"))
    node.kill()
    world.run(20 * DAY_S)
    node.solar_w, node.down_s, spent_j = 5.0, 10 * DAY_S, node.learning_j
    node.charge(0.3)
    for attempt in range(200):
        node.wall_s = -world.now_s if attempt % 3 else EPOCH_S  # its clock is set only when it lasts long enough
        node.disk.fuse = 1 + attempt % 12
        node.boot()
        world.run(3)
        node.kill()
        world.run(60)
    assert node.learning_j == spent_j
    node.disk.fuse, node.solar_w = float("inf"), 20.0
    node.charge(1.0)
    node.boot()
    world.run(60)
    assert node.machine.resources.allowance.used_bytes(node.now_s) < 20e6
    world.until(lambda: world.resting)
    assert world.audit.head_counts() == {"c0": 100, "c1": 100}


@pytest.mark.parametrize("victim", ["coordinator", "node"])
@pytest.mark.parametrize("wall", ["1970", "a day ahead", "a day behind"])
def test_a_reboot_with_a_wrong_clock_mid_round(victim, wall):
    world = World(nodes=2)
    node = world.nodes["n0"]
    station = world.hub if victim == "coordinator" else node
    world.run(2 * HOUR_S)
    world.until(lambda: is_working(node))
    number, before_s, hours = world.hub.machine.state.round, station.now_s, node.rows(Hour)
    station.wall_s = {"1970": -world.now_s, "a day ahead": EPOCH_S + DAY_S, "a day behind": EPOCH_S - DAY_S}[wall]
    station.reboot()
    assert station.now_s >= before_s
    world.run(2 * HOUR_S)
    # A node cannot tell a clock that is ahead from a day in the dark, so it lets that round go.
    missed = (victim, wall) == ("node", "a day ahead")
    assert (world.audit.fates.get(("n0", number)) == "counted") != missed
    assert contributors(world, since_round=number) == {"n0", "n1"}
    assert node.rows(Hour)[: len(hours)] == hours
    assert {round(row.solar_w) for row in node.rows(Hour)} == {20}
    assert max(row.energy_j for row in node.rows(Turn)) < 1700


def test_a_node_that_sleeps_with_an_update_delivers_it_when_it_wakes():
    world = World(nodes=1)
    node = world.nodes["n0"]
    world.until(lambda: world.messages(Update))
    node.set_online(False)
    node.charge(0.05)
    node.solar_w = 0.0
    world.run(3 * HOUR_S)
    assert node.rows(Slept)
    node.charge(1.0)
    node.set_online(True)
    world.until(lambda: world.audit.receipts, within_s=7 * HOUR_S)
    assert world.hub.rows(Contribution)[0].late
