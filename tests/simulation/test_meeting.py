"""How nodes and a coordinator find each other: at the start, after a lost store, and across releases."""

import logging
from pathlib import Path

import msgpack
import pytest

from simulation.harness.world import World
from sunfed.config.methods import Recipe
from sunfed.errors import PeerError
from sunfed.protocol import messages
from sunfed.protocol.history import Hour, Slept, Turn
from sunfed.protocol.messages import COORDINATOR, VERSION, Hello, Invitation, Offer, Report, Standby, Terms
from sunfed.units import HOUR_S
from support.reporting_fleet import STATUS

RELEASED = Path(__file__).parents[1] / "system" / "released"
REPORT = Report(journal=1, clock_s=0, status=STATUS, first=0)


@pytest.mark.parametrize("course", ["scratch", "generations"])
@pytest.mark.parametrize("first_scan", ["slow", "quick"])
def test_the_first_round_waits_for_nodes_that_are_still_scanning_their_data(course, first_scan):
    """A node scans once before its first offer, and again when it has the terms. It reports as soon as it connects."""
    world = World(course, nodes=3, boot=False)
    if first_scan == "quick":
        for station in world.stations:
            station.boot()
        world.until(lambda: all(node.jobs and not node.job for node in world.nodes.values()))
    for node, scan_s in zip(world.nodes.values(), (1, 100, 300), strict=True):
        node.scan_s = scan_s
    for station in world.stations:
        station.boot()
    for name in world.nodes if first_scan == "slow" else ():
        world.inject(name, COORDINATOR, REPORT)
    world.until(lambda: world.rounds, within_s=HOUR_S)
    assert world.rounds[0].updates == 3


def test_a_coordinator_with_a_new_store_wakes_a_resting_node_at_its_next_report():
    world = World("generations", nodes=1)
    world.until(lambda: world.resting)
    offers = len(world.messages(Offer))
    world.until(lambda: len(world.messages(Offer)) > offers)
    world.run(60)
    world.hub.kill()
    world.hub.format()
    world.hub.boot()
    world.run(60)
    assert not world.hub.machine.roster.members
    world.inject("n0", COORDINATOR, REPORT)
    world.until(lambda: world.rounds, within_s=300)
    assert world.rounds[0].updates == 1


def grown(message, **fields):
    return bytes([VERSION]) + msgpack.packb({"kind": message.kind} | message.sent_fields() | fields)


@pytest.fixture
def world():
    world = World(nodes=1)
    world.close_rounds(1)
    return world


@pytest.mark.parametrize(("sender", "receiver"), [("n0", COORDINATOR), (COORDINATOR, "n0")])
def test_an_unknown_kind_of_message_is_logged_and_ignored(world, caplog, sender, receiver):
    before = [dict(station.disk.state) for station in world.stations], len(world.sent)
    world.inject(sender, receiver, grown(Hello(), kind="weather"))
    assert "Ignored a message" in caplog.text and "weather" in caplog.text
    assert before == ([station.disk.state for station in world.stations], len(world.sent))


def test_an_unknown_field_of_an_offer_or_a_report_is_logged_and_ignored(world, caplog):
    offer, report = world.messages(Offer)[-1], REPORT
    assert messages.decode(grown(offer, heat_c=40)) == offer
    assert messages.decode(grown(report, status=STATUS.model_dump() | {"fan_rpm": 9}, signal_db=3)) == report
    assert "heat_c" in caplog.text and ("fan_rpm" in caplog.text or "signal_db" in caplog.text)
    assert {record.levelno for record in caplog.records} == {logging.WARNING}


def test_terms_from_a_release_with_one_more_setting_are_read_while_it_has_its_default(world):
    class LaterRecipe(Recipe):
        proximal: float = 0.0

    class LaterTerms(Terms):
        recipe: LaterRecipe

    terms = world.messages(Terms)[0]
    later = LaterTerms.model_validate(terms.model_dump())
    assert messages.decode(messages.encode(later)) == terms and later.digest() == terms.digest()
    with pytest.raises(PeerError, match="proximal"):
        messages.decode(messages.encode(later.changed(recipe=later.recipe.changed(proximal=0.1))))


@pytest.mark.parametrize("kind", [Terms, Invitation])
def test_an_instruction_that_can_be_read_only_in_part_is_refused(world, kind):
    with pytest.raises(PeerError, match="noise"):
        messages.decode(grown(world.messages(kind)[0], noise=1.0))


@pytest.mark.parametrize("name", ["offer", "report"])
def test_a_node_of_release_0_2_0_is_marked_outdated_and_told_so(world, name):
    world.inject("old", COORDINATOR, (RELEASED / f"{name}-0.2.0.bin").read_bytes())
    entry = world.hub.disk.state["stranger/old"]
    assert entry.outdated and "upgrade sunfed on that end" in entry.problem
    assert "old" not in world.hub.machine.roster.members and world.messages(Standby, receiver="old")


def test_a_node_that_is_left_behind_minds_its_battery_and_keeps_its_model(world):
    node = world.nodes["n0"]
    world.order(mode="paused")
    world.until(lambda: node.machine.deployed and not node.machine.state.duty)
    world.hub.kill()
    deployed, hours = node.machine.deployed, len(node.rows(Hour))
    for minute in range(0, 600, 10):
        later = bytes([VERSION + 1]) + Hello().pack()
        world.after(60 * minute, lambda later=later: world.inject(COORDINATOR, "n0", later))
    world.run(5 * HOUR_S)
    assert "upgrade sunfed on this end" in node.rows(Turn)[-1].reason
    assert len(node.rows(Hour)) == hours + 5 and not node.rows(Slept)
    node.charge(0.05)
    node.solar_w = 0.0
    world.run(HOUR_S)
    node.sweep()
    assert node.rows(Slept) and node.machine.deployed == deployed
    assert all(map(node.disk.blobs.read, deployed.parts))
