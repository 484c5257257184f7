"""What the coordinator must remember across a power cut. Nodes have rows of their own, so writes stay small."""

from typing import ClassVar, Literal
from sunfed.protocol.jobs import Created
from sunfed.protocol.jobs import Evaluated
from sunfed.protocol.jobs import Work
from sunfed.protocol.messages import Invitation
from sunfed.protocol.messages import Update
from sunfed.records import Keyed, Record
from sunfed_coordinator.state.progress import GlobalState

# How a node's part in a round has ended. After "late" its update may still count.
Outcome = Literal["open", "stored", "late", "stopped", "refused"]


class Participation(Record):
    """A node's place in a round."""

    invitation: Invitation
    subject: str
    serial: int
    outcome: Outcome = "open"
    refusal: str = ""  # in words, why no update came or counts

    @property
    def answered(self) -> bool:
        return self.outcome not in ("open", "late")


class Member(Keyed):
    KEY: ClassVar = "member"

    samples: int = 0
    initial_j: float = 0.0
    times: int = 0  # that it was invited to learn
    has_trained: bool = False
    wakings: int = 0  # of a resting course, so that it could train for the first time
    refused_statistics: str | None = None  # not to be asked for again
    seat: Participation | None = None  # its latest


class NodeStatistics(Keyed):
    """A node's classes, and its statistics in the fleet's sum."""

    KEY: ClassVar = "holding"

    classes: tuple[str, ...] = ()
    statistics: str | None = None
    counted: tuple[str, ...] = ()
    ever_counted: bool = False  # in any generation, so the adopted model may rest on them


class Pending(Keyed):
    """An update that is stored and not yet part of the model."""

    KEY: ClassVar = "pending"

    node: str
    work: Work
    update: Update
    subject: str
    serial: int


class RejectedNode(Keyed):
    """Why a node's messages cannot be read."""

    KEY: ClassVar = "stranger"

    problem: str
    outdated: bool = False  # it speaks an older version of the protocol


class OpenRound(Record):
    work: Work
    deadline_s: float
    offers: int


class FleetState(Record):
    created: Created | None = None
    created_for: tuple[float, ...] = ()  # the pruning ratios on its card
    progress: GlobalState | None = None
    nominated_s: float = 0.0
    evaluated: Evaluated | None = None
    evaluated_model: str | None = None
    reported_model: str | None = None  # the adopted one, when a round last closed
    round: int = 0
    open: OpenRound | None = None
    closed_s: float | None = None
    notes: tuple[str, ...] = ()  # for the next round's row
    cohort: tuple[str, ...] = ()
    rollbacks: tuple[int, ...] = ()  # the orders that have been carried out
