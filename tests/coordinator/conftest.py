from contextlib import closing

import pytest

from sunfed.protocol.history import Inferred, Slept, Turn
from sunfed.protocol.jobs import Evaluated, Labels
from sunfed.protocol.messages import COORDINATOR
from sunfed_coordinator.state import desk as desk_state
from sunfed_coordinator.state.fleet import FleetState
from support.reporting_fleet import HOUR, NASTY, STATION, WORKED, Desk


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path / "fleet")
    with closing(desk.store):
        yield desk


@pytest.fixture
def nasty(desk):
    """A fleet in which every name and reason is made to be misread."""
    for text in NASTY:
        rows = [HOUR, WORKED, Turn(round=2, margin_j=-1, reason=text), Slept(duration_s=3600, reason=text), HOUR]
        desk.report(
            text,
            rows=[*rows, Inferred(samples=5, energy_j=2)],
            release=text,
            reason=text,
            held_back=(text,),
            station=STATION.changed(fault=text),
        )
        desk.count(text, {0: {text: 2}})
        desk.site(text, (text, text.upper()), fault=text)
    desk.round(1, note=" ".join(NASTY))
    evaluated = Evaluated(accuracy=0.5, by_class=dict.fromkeys(NASTY, 0.5))
    desk.store.save(COORDINATOR, "state", FleetState(evaluated=evaluated))
    desk.store.save(COORDINATOR, "desk", desk_state.Desk(labels=Labels(by_class=dict.fromkeys(NASTY, 3))))
    desk.commit()
    return desk
