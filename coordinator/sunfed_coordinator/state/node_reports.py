"""What the coordinator stores for people to read: each node's latest word, and its own condition."""

from typing import ClassVar

from sunfed.protocol.history import Contribution, Inferred, Slept, Turn
from sunfed.protocol.messages import Status
from sunfed.records import Keyed, Record

LARGEST = 1e16  # of any number in a row, so that no sum overflows
CONDITION = "condition"


class NodeTotals(Record):
    """What one node has done since it joined."""

    updates: int = 0
    sat_out: int = 0
    turns_j: float = 0.0
    updates_j: float = 0.0
    inferred: float = 0.0
    inference_j: float = 0.0
    slept_s: float = 0.0

    @property
    def learning_j(self) -> float:
        """Updates tell of it at once. Turns are reported later, and include work that came to nothing."""
        return max(self.turns_j, self.updates_j)

    def after(self, row: Record) -> "NodeTotals":
        match row:
            case Contribution():
                return self.changed(updates=self.updates + 1, updates_j=self.updates_j + min(row.energy_j, LARGEST))
            case Turn() if not row.unasked:
                return self.changed(sat_out=self.sat_out + (not row.work), turns_j=self.turns_j + max(0, row.energy_j))
            case Inferred():
                inferred, energy_j = max(0, row.samples), max(0, row.energy_j)
                return self.changed(inferred=self.inferred + inferred, inference_j=self.inference_j + energy_j)
            case Slept():
                return self.changed(slept_s=self.slept_s + max(0, row.duration_s))
        return self


class NodeReport(Keyed):
    KEY: ClassVar = "heard"

    status: Status | None = None
    at_s: float = 0.0  # when that came
    clock_s: float = 0.0
    journals: tuple[tuple[int, int], ...] = ()  # each with the number of the next row that is wanted; newest last
    lost: float = 0.0  # rows that its outbox dropped, or that could not be read
    sums: NodeTotals = NodeTotals()


class CoordinatorHealth(Record):
    """What `sunfed status` cannot work out from the rest of the store."""

    release: str = ""
    page: str = ""
    method: str = ""
    waiting_for: str = ""
    failure: str = ""
    finished: bool = False
    stall: str = ""  # why learning is stuck, and what would help
