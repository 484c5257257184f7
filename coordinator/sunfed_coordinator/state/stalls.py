"""What keeps coming to nothing at the coordinator: nodes whose updates are refused, and classes that never answer."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Mapping
from typing import Any

from sunfed.protocol.jobs import Work
from sunfed.protocol.events import Save
from sunfed.records import Record
from sunfed.protocol.backoff import Backoff
from sunfed.units import DAY_S

LONGEST_WAIT_S = 7 * DAY_S  # longer than a dull spell, and than the longest pause after failures
WAITS = "waits"


class RefusalBackoff(dict[str, Backoff]):
    """By node. A receipt leaves before its update is judged, so the node cannot count these. A restart forgets them."""

    def count(self, node: str, work: Work, refusal: str | None, now_s: float) -> None:
        if refusal:
            self[node] = self.get(node, Backoff()).after_failure(work, f"its update was refused, as {refusal}", now_s)
        elif node in self:
            self[node] = self[node].after_success(work)

    def reason(self, node: str, now_s: float, work: Work | None = None) -> str:
        return self[node].reason(now_s, work) if node in self else ""


class Since(Record):
    by_class: dict[str, float] = {}


class ClassWaits:
    """Since when each class has held up a step. It is stored apart, where a release without it takes no notice."""

    def __init__(self, saved: Mapping[str, Any], save: Callable[[Save], None]) -> None:
        self.since_s, self._save = Since.model_validate(saved.get(WAITS, {})).by_class, save
        self.overdue: set[str] = set()

    def begin(self, classes: Collection[str], now_s: float) -> None:
        self._keep(dict.fromkeys(sorted(classes), now_s) | self.since_s)

    def end(self, classes: Iterable[str]) -> None:
        ended = set(classes)
        self.overdue -= ended
        self._keep({name: since_s for name, since_s in self.since_s.items() if name not in ended})

    def review(self, now_s: float) -> bool:
        """Say whether another class has become overdue."""
        before = self.overdue
        self.overdue = {name for name, since_s in self.since_s.items() if now_s - since_s >= LONGEST_WAIT_S}
        return self.overdue != before

    def _keep(self, since_s: dict[str, float]) -> None:
        if since_s != self.since_s:
            self.since_s = since_s
            self._save(Save(WAITS, Since(by_class=since_s) if since_s else None))
