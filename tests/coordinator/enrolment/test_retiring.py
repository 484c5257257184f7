"""`retire` keeps what a node taught, and `revoke` asks before a class goes."""

import io
import sys
from contextlib import closing

import pytest

from sunfed_coordinator import orders
from sunfed_coordinator.enrolment import enrolled
from sunfed_coordinator.enrolment.sole_classes import sole_classes
from support.reporting_fleet import Desk


@pytest.fixture
def desk(fleet):
    """North alone teaches lynx."""
    settings = fleet.config.read_text()
    desk = Desk(fleet.folder)
    fleet.config.write_text(settings)
    desk.site("north", ["fox", "lynx"])
    desk.site("south", ["fox"])
    desk.commit()
    with closing(desk.store):
        yield desk


def standing(fleet):
    """Who has lost access, who is retired, and who is revoked."""
    given = orders.read(fleet.state_dir())
    return list(fleet.roll().revoked()), given.retired, given.revoked


def test_retiring_closes_the_broker_and_keeps_the_share_until_it_is_revoked(fleet, desk, sunfed):
    assert enrolled.read(fleet.folder) == ["north", "south"]
    status, said = sunfed("retire", "north", "--fleet", fleet.folder)
    assert status == 0 and "keeps what it has taught" in said
    assert standing(fleet) == (["north"], ("north",), ())
    assert "user north\ntopic deny #" in (fleet.broker / "topics.acl").read_text()
    assert enrolled.read(fleet.folder) == ["south"]

    status, said = sunfed("revoke", "north", "--fleet", fleet.folder, "--yes")
    assert status == 0 and "go with north: lynx." in said and standing(fleet)[2] == ("north",)
    assert sunfed("revoke", "north", "--fleet", fleet.folder)[0] == 0
    assert "does not bring it back" in sunfed("retire", "north", "--fleet", fleet.folder)[1]


def test_with_no_class_at_stake_nothing_is_asked(fleet, desk, sunfed):
    assert sunfed("revoke", "south", "--fleet", fleet.folder)[0] == 0
    assert standing(fleet) == (["south"], (), ("south",))


def test_without_a_terminal_access_ends_and_the_class_stays(fleet, desk, sunfed):
    status, said = sunfed("revoke", "north", "--fleet", fleet.folder)
    assert status == 2 and all(words in said for words in ("lynx", "--yes", "sunfed retire north"))
    assert standing(fleet) == (["north"], ("north",), ())


@pytest.mark.parametrize(("typed", "status", "revoked"), [("y\n", 0, ("north",)), ("\n", 1, ()), ("", 1, ())])
def test_access_does_not_wait_for_the_answer(fleet, desk, sunfed, monkeypatch, typed, status, revoked):
    class Terminal(io.StringIO):
        def isatty(self):
            assert standing(fleet) == (["north"], ("north",), ())
            return True

    monkeypatch.setattr(sys, "stdin", Terminal(typed))
    assert sunfed("revoke", "north", "--fleet", fleet.folder)[0] == status
    assert standing(fleet)[2] == revoked


def test_a_state_that_cannot_be_read_delays_no_loss_of_access(fleet, sunfed):
    fleet.state_dir().mkdir()
    (fleet.state_dir() / "store.sqlite").write_text("not a database" * 100)
    status, said = sunfed("revoke", "north", "--fleet", fleet.folder)
    assert status == 2 and "cannot be read" in said and standing(fleet) == (["north"], ("north",), ())
    assert sunfed("revoke", "north", "--fleet", fleet.folder, "--yes")[0] == 0


@pytest.mark.parametrize(
    ("other", "order", "lost"),
    [
        ({}, None, []),
        ({}, orders.retire, []),
        ({}, orders.revoke, ["lynx"]),
        ({"holding": {"counted": ()}}, None, ["lynx"]),
        ({"fault": "its labels are wrong"}, None, ["lynx"]),
    ],
)
def test_another_holder_keeps_a_class_only_if_it_is_counted(desk, other, order, lost):
    desk.site("north-b", ["lynx"], **other)
    desk.commit()
    if order:
        order(desk.state, "north-b")
    assert sole_classes(desk.state, "north") == lost
