"""The coordinator's rows about nodes: in memory for speed, and saved whenever they change."""

from collections import Counter
from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Mapping
from typing import Any
from typing import Generic
from typing import TypeVar

from sunfed.protocol.jobs import Work
from sunfed.protocol.events import Save
from sunfed.records import MAX_CLASSES
from sunfed.records import Keyed
from sunfed_coordinator.state.stalls import RefusalBackoff
from sunfed_coordinator.state.stalls import ClassWaits
from sunfed_coordinator.state.fleet import NodeStatistics
from sunfed_coordinator.state.fleet import Member
from sunfed_coordinator.state.fleet import Pending
from sunfed_coordinator.state.fleet import RejectedNode

MAX_NODES = 100_000

RecordT = TypeVar("RecordT", bound=Keyed)


class Rows(dict[str, RecordT], Generic[RecordT]):
    """Change it with `put` and `drop` alone."""

    def __init__(self, kind: type[RecordT], saved: Mapping[str, Any], save: Callable[[Save], None]) -> None:
        self._prefix, self._save = f"{kind.KEY}/", save
        own = ((key, value) for key, value in sorted(saved.items()) if key.startswith(self._prefix))
        super().__init__((key.removeprefix(self._prefix), kind.model_validate(value)) for key, value in own)

    def put(self, key: str, record: RecordT) -> None:
        self[key] = record
        self._save(Save(self._prefix + key, record))

    def drop(self, key: str) -> None:
        if self.pop(key, None):
            self._save(Save(self._prefix + key, None))


class Roster:
    def __init__(self, saved: Mapping[str, Any], save: Callable[[Save], None]) -> None:
        self.members, self.holdings = Rows(Member, saved, save), Rows(NodeStatistics, saved, save)
        self.pending, self.rejected = Rows(Pending, saved, save), Rows(RejectedNode, saved, save)
        self.refusals, self.waits = RefusalBackoff(), ClassWaits(saved, save)
        self.classes = Counter(name for node in self.members for name in self.holdings[node].classes)

    def introduce(self, node: str, classes: tuple[str, ...]) -> str:
        """Admit a node, or note its new classes. Return why not, if that would pass a limit."""
        if node not in self.members and len(self.members) >= MAX_NODES:
            return f"a fleet has at most {MAX_NODES} nodes"
        if len(self.classes) + len(set(classes) - self.classes.keys()) > MAX_CLASSES:
            return f"a fleet has at most {MAX_CLASSES} classes"
        holding = self.holdings.get(node, NodeStatistics())
        if node not in self.members:
            self.members.put(node, Member())
        elif classes == holding.classes:
            return ""
        self._recount(holding.classes, classes)
        self.holdings.put(node, holding.changed(classes=classes))
        return ""

    def expel(self, node: str) -> None:
        """Its holding stays until its statistics are out of the sum."""
        self.members.drop(node)
        self._recount(self.holdings[node].classes, ())
        self.holdings.put(node, self.holdings[node].changed(classes=()))
        for key in [key for key, pending in self.pending.items() if pending.node == node]:
            self.pending.drop(key)

    def amend(self, node: str, **fields: Any) -> None:
        self.members.put(node, self.members[node].changed(**fields))

    def waiting(self, work: Work) -> dict[str, Pending]:
        return {key: pending for key, pending in sorted(self.pending.items()) if pending.work == work}

    def samples(self) -> int:
        return sum(member.samples for member in self.members.values())

    def _recount(self, old: Collection[str], new: Collection[str]) -> None:
        self.classes.update(new)
        for name in old:
            self.classes[name] -= 1
            if not self.classes[name]:
                del self.classes[name]
                self.waits.end([name])
