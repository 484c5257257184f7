"""Fills a coordinator's store by sending reports to the real `TelemetryReceiver`, and runs the command on it."""

import csv
import json
import sys
import time

import pytest

from sunfed.clock import Clock
from sunfed.protocol.events import Log, Received, Save, Send, Tick
from sunfed.protocol.history import Hour, Round, Score, Totals, Turn
from sunfed.protocol.messages import COORDINATOR, Counts, Report, StationStatus, Status
from sunfed.protocol.model_card import TrainConfig
from sunfed.records import Blob
from sunfed.service import run_lock
from sunfed.storage.store import Store
from sunfed.units import HOUR_S, WH_J
from sunfed_cli.main import main
from sunfed_coordinator.rounds.machine import Coordinator
from sunfed_coordinator.rounds.telemetry import TelemetryReceiver
from sunfed_coordinator.state.fleet import FleetState, Member, NodeStatistics, SiteCounts
from sunfed_coordinator.state.node_reports import CoordinatorHealth
from sunfed_coordinator.state.progress import GlobalState, ModelRecord
from sunfed_coordinator.state.trial import Trial
from sunfed_coordinator.state.versions import Version
from sunfed_coordinator.wiring import with_stations

MODEL = "1" * 64
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
CHROMIUM_FLAGS += ["--disable-component-update", "--disable-sync"]
NASTY = [
    '<img src=x onerror="window.ran=1">',
    "</script><script>window.ran=1</script>",
    "=1+1",
    '<a href="#x">it\'s</a>',
    "[red]\x1b[2J\n\\\u202e",
    "__proto__",
]
STATUS = Status(
    release="0.1.0",
    costs="measured",
    mains=False,
    stored_j=96 * WH_J,
    capacity_j=240 * WH_J,
    reserve_j=118 * WH_J,
    load_w=4,
    reason="",
    used_bytes=40_000_000,
    monthly_bytes=1e9,
    held_back=(),
    asleep=False,
    next_in_s=900,
)
STATION = StationStatus(model=MODEL, frame_age_s=300, free_bytes=20 * 10**9, disk_bytes=64 * 10**9)
HOUR = Hour(stored_j=96 * WH_J, capacity_j=240 * WH_J, threshold_j=118 * WH_J, solar_w=20, load_w=4)
WORKED = Turn(
    round=1,
    margin_j=1e4,
    work="train",
    config=TrainConfig(epochs=2, batch=64),
    energy_j=900,
    planned_j=800,
    metered_j=850,
)


class Desk:
    """A coordinator's store, in FOLDER/state."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "coordinator.toml").write_text("")
        self.folder, self.state, self.clock = folder, folder / "state", Clock(None)
        self.store, self.sent, self.revision = Store(self.state), {}, 0
        self.restart()

    def restart(self):
        saved = self.store.load(COORDINATOR)
        self.coordinator = Coordinator(Trial(), {})
        self.listener = TelemetryReceiver(
            self.coordinator, saved, CoordinatorHealth(release="0.1.0"), self.store.log, lambda: (0, 0, "")
        )
        self.handle(Tick(), self.clock.now_s())

    def handle(self, event, now_s):
        actions = self.listener.handle(event, now_s)
        for action in actions:
            if isinstance(action, Save):
                self.store.save(COORDINATOR, *action)
            elif isinstance(action, Log):
                self.store.log(COORDINATOR, now_s, action.record)
        return [action.message for action in actions if isinstance(action, Send)]

    def report(self, node, ago_s=0, rows=(), **status):
        """The rows are an hour apart, and the last is as old as the report."""
        packed = [(round(HOUR_S * (len(rows) - 1 - i)), type(row).__name__, row.pack()) for i, row in enumerate(rows)]
        first = self.sent.get(node, 0)
        self.sent[node] = first + len(rows)
        report = Report(journal=1, clock_s=time.time(), status=STATUS.changed(**status), first=first, rows=packed)
        self.handle(Received(node, report), self.clock.now_s() - ago_s)

    def count(self, node, hours):
        """`hours` has the events by class, for each number of hours before the one under way."""
        hour_s = time.time() // HOUR_S * HOUR_S
        rows = tuple((int(hour_s - ago * HOUR_S), by_class) for ago, by_class in hours.items())
        self.revision += 1
        counts = Counts(log=self.revision, after=0, upto=1, hours=rows)
        with_stations(self.listener, self.coordinator, self.store, None).handle(
            Received(node, counts), self.clock.now_s()
        )

    def round(self, number, ago_s=0, note="", model=None):
        accuracy, at_s = 1 - 1 / (number + 1), self.clock.now_s() - ago_s
        score = Score(validation=accuracy, test=None, by_class={})
        counts = {"offers": 3, "invited": 2, "updates": 2, "adopted": True, "by_class": {}}
        row = Round(number=number, work="train", accuracy=accuracy, score=score, note=note, model=model, **counts)
        totals = Totals(learning_energy_j=900 * number, bytes_up=50_000 * number, bytes_down=90_000 * number)
        for record in (row, totals):
            self.store.log(COORDINATOR, at_s, record)

    def adopt(self, *classes, round_=1):
        """A head that has learnt these classes."""
        blob = Blob(digest="0" * 64, size_bytes=1)
        head = Version(model=MODEL, whole=blob, exact=blob.digest, classes=classes)
        progress = GlobalState(
            stage="rest", trained=head, adopted=ModelRecord(weights=head, backbone=head, round=round_)
        )
        self.store.save(COORDINATOR, "state", FleetState(progress=progress))

    def site(self, node, classes, counts=None, holding=None, **member):
        """`counts` has each class's validation samples and hits, then the same for test."""
        holding = {"classes": tuple(classes), "counted": tuple(classes)} | (holding or {})
        self.store.save(COORDINATOR, f"member/{node}", Member(**{"samples": 100} | member))
        self.store.save(COORDINATOR, f"holding/{node}", NodeStatistics(**holding))
        if counts:
            self.store.save(COORDINATOR, f"counts/{node}", SiteCounts(model=MODEL, at_s=0, by_class=counts))

    def commit(self):
        self.store.save("@clock", "mark", self.clock.mark())
        self.store.commit()


def sunfed(capsys, *arguments):
    """Return the exit status and all that was printed."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_:
        patch.setattr(sys, "argv", ["sunfed", *map(str, arguments)])
        main()
    return exit_.value.code, "".join(capsys.readouterr())


def look(capsys, desk):
    """The exit status, text and JSON of `sunfed status` while the coordinator runs."""
    desk.commit()
    with run_lock.announced(desk.state):
        code, text = sunfed(capsys, "status", "--fleet", desk.folder)
        return code, text, json.loads(sunfed(capsys, "status", "--fleet", desk.folder, "--json")[1])


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
