"""Wraps the coordinator's machine, and keeps the counts and the pictures that camera stations send."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import ClassVar

from sunfed.protocol.events import Action, Event, Machine, Received, Send, Wrapper
from sunfed.protocol.history import Events, FleetEvents, NodeEvents
from sunfed.protocol.messages import COORDINATOR, Counts, CountsNoted, Picture, PictureNoted
from sunfed.records import Keyed

MAX_EVENTS = 10**9  # of one class in one hour, so that no sum overflows
NO_FOLDER = "the coordinator has no task.data to keep pictures in. Set it, and start the coordinator again"


class CountsCursor(Keyed):
    """How far a node's counts have come. It lies in the history beside them, so neither outlasts the other."""

    KEY: ClassVar = "CountsCursor"

    log: int = 0
    upto: int = 0


class StationReceiver(Wrapper):
    """`log_over` replaces a row of history, in this event's commit, and `logged` reads the row that is there.

    `file` stores a picture, or says why it cannot.
    """

    def __init__(
        self,
        machine: Machine,
        ignores: Callable[[str], bool],
        cursors: Iterable[tuple[str, float, CountsCursor]],
        log_over: Callable[[str, float, Keyed], None],
        logged: Callable[[type[Events], str, float], Events | None],
        file: Callable[[str, Picture], str] | None,
    ) -> None:
        super().__init__(machine)
        self._machine, self._ignores, self._log_over, self._file = machine, ignores, log_over, file
        self._logged = logged
        self._cursors = {node: cursor for node, _, cursor in cursors}

    def handle(self, event: Event, now_s: float) -> list[Action]:
        actions = self._machine.handle(event, now_s)
        match event:
            case Received(node, Counts() as counts) if not self._ignores(node):
                return [*actions, Send(node, self._keep(node, counts))]
            case Received(node, Picture() as picture) if not self._ignores(node):
                refusal = self._file(node, picture) if self._file else NO_FOLDER
                return [*actions, Send(node, PictureNoted(key=picture.key, refusal=refusal))]
        return actions

    def _keep(self, node: str, counts: Counts) -> CountsNoted:
        """A late or repeated message ends at or before the cursor, and so cannot bring back older figures."""
        cursor = self._cursors.get(node, CountsCursor())
        upto = cursor.upto if cursor.log == counts.log else 0
        if counts.after <= upto < counts.upto:
            for hour_s, by_class in counts.hours:
                self._replace_hour(node, hour_s, {name: min(count, MAX_EVENTS) for name, count in by_class.items()})
            self._cursors[node], upto = CountsCursor(log=counts.log, upto=counts.upto), counts.upto
            self._log_over(node, 0, self._cursors[node])
        return CountsNoted(log=counts.log, upto=upto)

    def _replace_hour(self, node: str, hour_s: int, by_class: dict[str, int]) -> None:
        def held(kind: type[Events], owner: str, at_s: float) -> Counter[str]:
            return Counter(row.by_class if (row := self._logged(kind, owner, at_s)) else {})

        before = held(Events, node, hour_s)
        for kind, owner, at_s in ((NodeEvents, node, 0), (FleetEvents, COORDINATOR, hour_s)):
            self._log_over(owner, at_s, kind(by_class=held(kind, owner, at_s) - before + Counter(by_class)))
        self._log_over(node, hour_s, Events(by_class=by_class))
