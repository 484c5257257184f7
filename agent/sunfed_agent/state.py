"""What a node must remember across a power cut."""

from sunfed.messages import Invitation, Terms, Update
from sunfed.records import Blob, Record


class Duty(Record):
    """An accepted invitation. Its step follows from what is here: fetch, apply, train, then upload."""

    invitation: Invitation
    deadline_s: float
    margin_j: float
    missing: tuple[Blob, ...]
    update: Update | None = None


class NodeState(Record):
    turn: int = 0
    earliest_s: float | None = None  # for the next offer
    held: dict[str, str] = {}  # a model's fingerprint -> its blob
    residual: str | None = None
    duty: Duty | None = None


class Knowledge(Record):
    """Changes rarely, so it is stored apart."""

    terms: Terms | None = None
    samples: int = 0
    classes: tuple[str, ...] = ()
    surveyed_s: float | None = None
    problem: str = ""  # why the survey failed
