"""The port through which a node knows its power."""

from collections.abc import Iterable
from typing import NamedTuple


class Reading(NamedTuple):
    """None is unknown, never zero. Powers are means since the reading before."""

    stored_j: float | None
    capacity_j: float | None
    solar_w: float | None
    load_w: float | None
    mains: bool = False


class Sensor:
    def read(self, now_s: float) -> Reading:
        raise NotImplementedError

    def recall(self, now_s: float) -> Iterable[tuple[float, Reading]]:
        """Timed readings from before the node's first start, if the source has any."""
        return ()

    def note_work(self, energy_j: float) -> None:
        """Hear of a round's planned cost. Only a source with no meter of its own needs it."""


class Mains(Sensor):
    def read(self, now_s: float) -> Reading:
        return Reading(None, None, None, None, mains=True)
