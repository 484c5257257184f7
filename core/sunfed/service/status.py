"""A fleet or a node at a glance. The terminal, the page and the metrics all show one `Overview`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from typing import Any, Literal, NamedTuple

from sunfed import formatting
from sunfed.clock import CLOCK, Clock, Mark
from sunfed.config.privacy import PrivacyBudget
from sunfed.formatting import some
from sunfed.protocol import codes
from sunfed.protocol.history import Turn
from sunfed.protocol.messages import StationStatus, Status
from sunfed.service.sealing_notes import Sealing
from sunfed.storage.store import Store
from sunfed.units import DAY_S, HOUR_S, WH_J

VERSION = 1  # of the JSON
GRACE_S = 900.0  # past a report that was due; a link may take minutes to come back
NIGHT_S = 16 * HOUR_S
LOW_SHARE = 0.1
LOW_DISK_SHARE, LOW_DISK_BYTES = 0.1, 10e9  # a disk is filling once what is free is under both

State = Literal["awake", "asleep", "silent", "refused", "outdated", "retired", "revoked", "unheard", "stopped"]
LEFT_OUT, STATION_FAULT = "left out as faulty", "station fault"
MAX_EXPLAINED = 5  # nodes with one kind of fault that get a line of their own


def last_mark(store: Store) -> Mark | None:
    """The time of a service's latest commit."""
    saved = store.load(CLOCK).get("mark")
    return Mark.model_validate(saved) if saved else None


class Timeline(NamedTuple):
    """Puts a store's times on the calendar. An emulated run has none, and counts days from its start."""

    now_s: float
    to_wall_s: float | None = None

    @classmethod
    def of(cls, store: Store) -> "Timeline | None":
        if not (saved := last_mark(store)):
            return None
        now = Clock(saved).mark()
        return cls(now.now_s, now.wall_s - now.now_s)

    def stamp(self, at_s: float) -> str | float:
        """For tables and JSON: ISO 8601 in this machine's zone, or the day."""
        if self.to_wall_s is None:
            return round(at_s / DAY_S, 6)
        return self.local(at_s).isoformat(timespec="seconds")

    def local(self, at_s: float) -> datetime:
        wall_s = max(DAY_S, at_s + (self.to_wall_s or 0))  # a node's ages can be anything
        return datetime.fromtimestamp(wall_s, timezone.utc).astimezone()

    def words(self, at_s: float, dated: bool = False) -> str:
        if self.to_wall_s is None:
            return f"day {at_s / DAY_S:.1f}"
        dated = dated or abs(at_s - self.now_s) >= DAY_S / 2
        return self.local(at_s).strftime("%Y-%m-%d %H:%M" if dated else "%H:%M")


@dataclass
class StationView:
    """A node that classifies. None is unknown: only the coordinator knows of rounds, and of what is adopted."""

    model: str | None = None  # the fingerprint of the one in use
    frame_ago_s: float | None = None
    is_quiet: bool | None = None
    free_bytes: int | None = None
    disk_bytes: int | None = None
    is_disk_filling: bool | None = None
    fault: str = ""
    model_round: int | None = None
    is_adopted: bool | None = None
    behind_s: float | None = None  # since its model was replaced
    is_far_behind: bool | None = None

    @classmethod
    def of(cls, status: StationStatus, ago_s: float) -> "StationView":
        frame_ago_s = None if status.frame_age_s is None else status.frame_age_s + ago_s
        view = cls(status.model, frame_ago_s, status.is_quiet, status.free_bytes, status.disk_bytes, fault=status.fault)
        if status.free_bytes is not None and status.disk_bytes:
            view.is_disk_filling = status.free_bytes < min(LOW_DISK_SHARE * status.disk_bytes, LOW_DISK_BYTES)
        return view

    def troubles(self) -> dict[str, bool]:
        return {
            "no frames from the camera": bool(self.is_quiet),
            "disk nearly full": bool(self.is_disk_filling),
            "not getting the adopted model": bool(self.is_far_behind),
            STATION_FAULT: bool(self.fault),
        }

    def cells(self) -> dict[str, str]:
        cells = {"Last frame": "", "Model": self._model(), "Free disk": ""}
        if self.frame_ago_s is not None:
            cells["Last frame"] = f"{formatting.span(self.frame_ago_s)} ago"
        elif self.is_quiet or self.disk_bytes:  # otherwise it may watch no folder
            cells["Last frame"] = "none yet"
        if self.free_bytes is not None and self.disk_bytes:
            cells["Free disk"] = f"{formatting.size(self.free_bytes)}, {self.free_bytes / self.disk_bytes:.0%}"
        return cells

    def _model(self) -> str:
        name = (self.model or "none yet")[:8] if self.model_round is None else f"round {self.model_round}"
        if self.is_adopted is None:
            return name
        if self.is_adopted:
            return f"{name}, adopted"
        return f"{name}, behind" + (f" for {formatting.span(self.behind_s)}" if self.model and self.behind_s else "")


@dataclass
class NodeView:
    """None is unknown. The figures are those of the node's latest report."""

    name: str
    state: State
    heard_ago_s: float | None = None
    wakes_in_s: float | None = None
    release: str | None = None
    mains: bool = False
    stored_j: float | None = None
    capacity_j: float | None = None
    reserve_j: float | None = None
    lasts_s: float | None = None  # awake, with no sun
    used_bytes: int | None = None
    monthly_bytes: float | None = None
    held_back: tuple[str, ...] = ()
    lacking: tuple[int, ...] = ()  # the further samples that each of those needs
    privacy: PrivacyBudget | None = None
    reason: str = ""  # why it cannot work now
    code: str = ""  # of that reason
    last_turn: str = ""
    accuracy: str = ""  # of the adopted model on its validation data, in words
    fault: str = ""  # what is wrong with its data
    left_out: bool = False  # for that fault
    station: StationView | None = None
    recent_events: int | None = None  # in the last 24 hours

    @classmethod
    def of(cls, name: str, status: Status, ago_s: float) -> "NodeView":
        due_in_s = status.next_in_s - ago_s
        state: State = "silent" if due_in_s < -GRACE_S else "asleep" if status.asleep else "awake"
        view = cls(name, state, ago_s, max(0.0, due_in_s) if state == "asleep" else None, status.release, status.mains)
        view.note_battery(status.stored_j, status.capacity_j, status.reserve_j, status.load_w)
        view.used_bytes, view.monthly_bytes = status.used_bytes, status.monthly_bytes
        view.held_back, view.reason, view.code = status.held_back, status.reason, status.code
        view.lacking, view.privacy = status.lacking, status.privacy
        view.station = StationView.of(status.station, ago_s) if status.station else None
        return view

    def note_battery(
        self, stored_j: float | None, capacity_j: float | None, reserve_j: float | None, load_w: float | None
    ) -> None:
        self.stored_j, self.capacity_j, self.reserve_j = stored_j, capacity_j, reserve_j
        self.lasts_s = stored_j / load_w if stored_j is not None and load_w and load_w > 0.01 else None

    def note_last_turn(self, store: Store) -> None:
        for row in store.newest(Turn, self.name, 1):
            self.last_turn = Turn.model_validate(row.record).outcome

    @property
    def share(self) -> float | None:
        return self.stored_j / self.capacity_j if self.stored_j is not None and self.capacity_j else None

    def troubles(self) -> list[str]:
        """What someone should act on."""
        found = {self.state: self.state in ("silent", "refused", "outdated"), LEFT_OUT: self.left_out}
        if self.state in ("awake", "asleep"):
            found |= self._reported_troubles() | (self.station.troubles() if self.station else {})
        return [trouble for trouble, present in found.items() if present]

    def _reported_troubles(self) -> dict[str, bool]:
        return {
            "battery unknown": self.release is not None and not self.mains and self.share is None,
            f"battery under {LOW_SHARE:.0%}": self.share is not None and self.share < LOW_SHARE,
            "data allowance used up": bool(self.monthly_bytes and (self.used_bytes or 0) >= self.monthly_bytes),
            "data folder unreadable": self.code == codes.NO_DATA,
            "privacy ledger lost": bool(self.privacy and self.privacy.is_lost),
            "work keeps failing": self.code == codes.PAUSED,
        }

    def cells(self, timeline: Timeline) -> dict[str, str]:
        state: str = self.state
        if self.wakes_in_s is not None:
            state += f" until {timeline.words(timeline.now_s + self.wakes_in_s)}"
        elif self.state == "silent" and self.heard_ago_s is not None:
            state += f" for {formatting.span(self.heard_ago_s)}"
        known = self.share is not None and self.stored_j is not None
        return {
            "Node": self.name,
            "State": state,
            "Battery": "mains" if self.mains else f"{_wh(self.stored_j)}, {self.share:.0%}" if known else "",
            "Reserve": _wh(self.reserve_j),
            "Without sun": "" if self.lasts_s is None else formatting.span(self.lasts_s),
            "Data, 31 days": f"{self.used_bytes / 1e6:,.0f} of {self.monthly_bytes / 1e6:,.0f} MB"
            if self.used_bytes is not None and self.monthly_bytes
            else "",
            "Validation": "left out" if self.left_out else self.accuracy,
            "Privacy": str(self.privacy or ""),
            "Release": self.release or "",
            "Latest": self._latest(),
        }

    def held_back_words(self) -> str:
        """An older node gives no numbers."""
        needs = [f" needs {count} more" for count in self.lacking] + [""] * len(self.held_back)
        return ", ".join(map(str.__add__, self.held_back, needs))

    def _latest(self) -> str:
        if self.fault and self.state not in ("refused", "outdated"):
            return "; ".join(filter(None, [f"faulty: {self.fault}", self.reason]))
        if not self.reason or self.state in ("refused", "outdated"):
            return self.reason or self.last_turn
        return f"sitting out: {self.reason}"


@dataclass
class Overview:
    role: Literal["coordinator", "node", "run"]
    timeline: Timeline
    running: bool
    nodes: list[NodeView]
    facts: dict[str, Any] = field(default_factory=dict)
    headlines: dict[str, str] = field(default_factory=dict)  # the facts, in words
    problems: list[str] = field(default_factory=list)  # any of these makes the exit status 1
    notes: list[str] = field(default_factory=list)
    counts: list[dict[str, str]] = field(default_factory=list)  # a table of events, with a row for each class

    def judge_nodes(self) -> None:
        """Put the nodes in trouble first, and say what is wrong."""
        troubles = {node.name: node.troubles() for node in self.nodes}
        gone = ("retired", "revoked")
        self.nodes.sort(key=lambda node: (not troubles[node.name], node.state in gone, _natural(node.name)))
        # A faulty node gets a line of its own, with the reason.
        for kind in sorted({kind for kinds in troubles.values() for kind in kinds} - {LEFT_OUT, STATION_FAULT}):
            names = some(node.name for node in self.nodes if kind in troubles[node.name])
            if kind == "outdated":
                self.problems.append(f"Upgrade sunfed on {names}: the release there is too old to take part")
            else:
                self.problems.append(f"{kind.capitalize()}: {names}")
        faulty = [(it.name, it.station.fault) for it in self.nodes if it.station and STATION_FAULT in troubles[it.name]]
        self.problems += [f"Station fault on {name}: {fault}" for name, fault in faulty[:MAX_EXPLAINED]]
        if others := faulty[MAX_EXPLAINED:]:
            self.problems.append(f"Station fault: {some(name for name, _ in others)}")
        heard = [node for node in self.nodes if node.state in ("awake", "asleep")]
        if short := [node.name for node in heard if node.lasts_s is not None and node.lasts_s < NIGHT_S]:
            self.notes.append(f"Would not stay awake through {formatting.span(NIGHT_S)} of dark: {some(short)}")
        if holding := [f"{node.name} ({node.held_back_words()})" for node in heard if node.held_back]:
            self.notes.append(f"Classes held back until they have more new samples: {some(holding)}")
        uncounted = ((it.name, it.privacy) for it in heard if it.privacy and not it.privacy.is_lost)
        if few := [f"{name} (about {it.batch_samples})" for name, it in uncounted if it.is_unused]:
            self.notes.append(f"Too few samples yet for their privacy budget to be spent: {some(few)}")

    def note_sealing(self, store: Store) -> None:
        sealing, now_s = Sealing.of(store), self.timeline.now_s
        self.facts |= {"sealed": sealing.is_on, "unverified_senders": sorted(sealing.recent(now_s))}
        self.notes += sealing.notes(now_s)

    def as_data(self) -> dict[str, Any]:
        head = {"version": VERSION, "role": self.role, "time": self.timeline.stamp(self.timeline.now_s)}
        nodes = [
            vars(node)
            | {"station": node.station and asdict(node.station), "troubles": node.troubles()}
            | {"privacy": node.privacy and node.privacy.model_dump()}
            for node in self.nodes
        ]
        tail = {"problems": self.problems, "notes": self.notes, "nodes": nodes}
        return head | {"running": self.running} | self.facts | tail

    def table(self) -> tuple[Sequence[str], list[list[str]]]:
        """Headings and rows, without the columns in which no node has anything."""
        rows = _filled([node.cells(self.timeline) for node in self.nodes])
        return list(rows[0] if rows else ()), [list(row.values()) for row in rows]

    def stations(self) -> list[dict[str, str]]:
        """A table of their own, since one with every column would not fit a screen."""
        return _filled(
            [
                {"Station": node.name}
                | node.station.cells()
                | {"Events, 24 h": "" if node.recent_events is None else f"{node.recent_events:,}"}
                | {"Fault": node.station.fault}
                for node in self.nodes
                if node.station
            ]
        )


def _filled(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    headings = [heading for heading in (rows[0] if rows else ()) if any(row[heading] for row in rows)]
    return [{heading: row[heading] for heading in headings} for row in rows]


def _natural(name: str) -> tuple[str, int, str]:
    """So that node-2 comes before node-10."""
    return name.rstrip("0123456789"), len(name), name


def _wh(energy_j: float | None) -> str:
    return "" if energy_j is None else f"{energy_j / WH_J:,.{0 if abs(energy_j) >= 10 * WH_J else 2}f} Wh"
