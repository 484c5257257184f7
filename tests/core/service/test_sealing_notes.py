from contextlib import closing

import pytest

from sunfed.protocol.messages import COORDINATOR
from sunfed.service.sealing_notes import KEPT_S, MAX_SENDERS, NO_KEYS, REFRESH_S, Sealing, SealingNotes
from sunfed.storage.store import Store
from sunfed_agent.node.status import overview


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path)) as store:
        yield store


def test_notes_are_bounded_cost_few_writes_and_lapse(store):
    notes = SealingNotes(store, is_on=True)
    for index in range(2 * MAX_SENDERS):
        notes.note_unsealed(f"pole-{index}", b"\1", 0)
    store.commit()
    notes.note_unsealed("pole-0", b"\1", REFRESH_S - 1)
    notes.note_unsealed("another", b"\1", REFRESH_S - 1)
    assert not store.dirty and len(Sealing.of(store).senders) == MAX_SENDERS
    notes.note_unsealed("pole-0", b"\1", REFRESH_S)
    notes.note_unsealed(COORDINATOR, b"\3", KEPT_S)
    assert Sealing.of(store).notes(KEPT_S) == [
        "Unverified: unsealed messages came in the name of pole-0. Upgrade sunfed there",
        "Unverified: messages of a later protocol came in the name of the coordinator. Upgrade sunfed here",
    ]
    notes.note_sealed("pole-0")
    assert list(Sealing.of(store).senders) == [COORDINATOR]


def test_status_says_that_a_fleet_without_keys_is_unsealed_until_it_has_them(store, tmp_path, caplog):
    for is_on in (False, True):
        SealingNotes(store, is_on)
        view = overview(store, tmp_path, "pole")
        assert (view.facts["sealed"], view.notes) == (is_on, [] if is_on else [NO_KEYS])
    assert caplog.messages == [NO_KEYS]
