"""The rows that machines log and reports read. A class's name is its key in the store."""

from sunfed.jobs import Config
from sunfed.records import Record


class Hour(Record):
    """A node's battery, sampled once an hour. None is unknown."""

    stored_j: float | None
    capacity_j: float | None
    threshold_j: float | None
    solar_w: float | None
    load_w: float | None


class Turn(Record):
    """How one of a node's offers ended: with a configuration trained, or with the reason why not."""

    round: int | None
    margin_j: float
    config: Config | None = None
    energy_j: float = 0.0
    reason: str = ""


class Contribution(Record):
    node: str
    config: Config
    samples: int
    energy_j: float


class Round(Record):
    number: int
    offers: int
    invited: int
    contributions: tuple[Contribution, ...]
    accuracy: float | None  # on the coordinator's test data
    by_class: dict[str, float]
    note: str = ""
