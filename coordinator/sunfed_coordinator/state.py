"""What the coordinator must remember across a power cut. Each member is a row of its own, so writes stay small."""

from sunfed.jobs import Created, Evaluated, Route
from sunfed.messages import Update
from sunfed.records import Record
from sunfed_coordinator.versions import Version


class Seat(Record):
    """A node's place in a round."""

    round: int
    turn: int
    route: Route
    max_epochs: int | None
    update: Update | None = None  # set once its blob is stored
    refusal: str = ""  # why no update will count


class Member(Record):
    classes: tuple[str, ...] = ()
    initial_j: float = 0.0
    seat: Seat | None = None  # its latest


class OpenRound(Record):
    deadline_s: float
    offers: int
    note: str = ""
    aggregated: bool = False


class FleetState(Record):
    created: Created | None = None
    created_for: tuple[float, ...] = ()  # the pruning ratios on its card
    version: Version | None = None
    evaluated: Evaluated | None = None  # of `version`
    round: int = 0
    open: OpenRound | None = None
    cohort: tuple[str, ...] = ()
