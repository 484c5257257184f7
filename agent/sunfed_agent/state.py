"""What a node must remember across a power cut."""

from sunfed.history import Turn
from sunfed.jobs import Config, Held, Stock, Work
from sunfed.messages import Invitation, Slot, Status, Terms, Update
from sunfed.records import Blob, Record
from sunfed_agent.control.metering import Corrections

JOURNAL = "journal"


class Duty(Record):
    """An accepted invitation. Its step follows from what is here: fetch, apply, work, then upload."""

    invitation: Invitation
    deadline_s: float
    margin_j: float
    missing: tuple[Blob, ...]
    models: dict[str, str]  # fingerprint -> blob: those held at the start, and those made since
    config: Config | None = None  # once training has begun, so that it resumes from its checkpoint
    spent: Turn | None = None
    update: Update | None = None


class NodeState(Record):
    turn: int = 0
    earliest_s: float | None = None  # for the next offer
    held: dict[Slot, Held] = {}
    residuals: dict[Work, str] = {}
    duty: Duty | None = None

    def blobs(self) -> set[str]:
        digests = {*(held.blob for held in self.held.values()), *self.residuals.values()}
        if duty := self.duty:
            digests |= {blob.digest for route in duty.invitation.routes.values() for blob in route.blobs}
            digests |= {*duty.models.values(), *([duty.update.blob.digest] if duty.update else [])}
        return digests


class Knowledge(Record):
    """Changes rarely, so it is stored apart."""

    terms: Terms | None = None
    stock: Stock = Stock()
    surveyed_s: float | None = None
    gathered_s: float | None = None
    problem: str = ""  # why the survey failed
    corrections: Corrections = Corrections()
    crashed_batch: int | None = None  # of the latest training that the worker did not survive
    crashed_s: float = 0.0


class Journal(Record):
    """The outbox's place in its numbering, and the latest report."""

    identity: int
    first: int = 0  # the number of the oldest row that waits
    status: Status | None = None
    status_s: float = 0.0
    answered_s: float | None = None
    unanswered: bool = False  # a report had to be repeated
    told: str = ""  # why the coordinator has no work for this node
