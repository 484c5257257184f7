from contextlib import closing

import pytest

from sunfed.protocol.history import Inferred, Slept, Turn
from sunfed.protocol.jobs import Evaluated
from sunfed.protocol.messages import COORDINATOR
from sunfed_coordinator.state.fleet import FleetState
from support.reporting_fleet import HOUR, NASTY, WORKED, Desk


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
        desk.report(text, rows=[*rows, Inferred(samples=5, energy_j=2)], release=text, reason=text, held_back=(text,))
        desk.site(text, (text, text.upper()), fault=text)
    desk.round(1, note=" ".join(NASTY))
    evaluated = Evaluated(accuracy=0.5, by_class=dict.fromkeys(NASTY, 0.5))
    desk.store.save(COORDINATOR, "state", FleetState(evaluated=evaluated))
    desk.commit()
    return desk
