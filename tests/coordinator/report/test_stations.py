"""Counts, the health of stations and the desk, as `status`, the tables and the metrics show them."""

import json
import shutil
import subprocess
import time
from datetime import datetime
from pathlib import Path

import msgpack
import pytest

from sunfed.config.classes import ClassSettings
from sunfed.protocol.jobs import Labels
from sunfed.protocol.messages import COORDINATOR
from sunfed.service import run_lock
from sunfed.storage.store import Store
from sunfed.units import DAY_S, HOUR_S
from sunfed_agent.node import status as node_status
from sunfed_agent.node.state import JOURNAL, OutboxCursor
from sunfed_cli import status_view
from sunfed_coordinator.report import metrics, overview, page_data
from sunfed_coordinator.report.stored_fleet import opened
from sunfed_coordinator.state.desk import Desk
from sunfed_coordinator.state.fleet import FleetState
from support.reporting_fleet import HOUR, MODEL, STATION, STATUS, look, read_csv, sunfed

ALERTS = Path(__file__).parents[3] / "examples" / "alerts.yml"
OLD_MODEL = "2" * 64


@pytest.fixture(autouse=True)
def half_past(monkeypatch):
    """So that no hour ends during a test."""
    real = time.time
    shift_s = HOUR_S / 2 - real() % HOUR_S
    monkeypatch.setattr(time, "time", lambda: real() + shift_s)


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def shown(desk):
    """The page's sections by heading, and the lines of the metrics."""
    desk.commit()
    with opened(desk.state) as fleet:
        view = overview.overview(fleet)
        sections = {section["heading"]: section for section in page_data.fleet(fleet, view)["sections"]}
        return sections, metrics.exposition(view, {}).decode().splitlines()


def test_counts_follow_replaced_hours_renames_and_drops_everywhere(desk, capsys, tmp_path):
    for node in ("a", "b"):
        desk.report(node, station=STATION)
    desk.count("a", {0: {"fox": 9}, 23: {"foxx": 2, "fox": 1}, 24: {"fox": 4, "=cat": 3}})
    desk.count("b", {0: {"fox": 7}})
    desk.commit()
    desk.count("a", {0: {"fox": 5, "unknown": 4}})  # judged again, twice in one commit
    desk.count("a", {0: {"fox": 3, "unknown": 6}})
    classes = ClassSettings(rename={"foxx": "fox"}, drop=("=cat",))
    desk.store.save(COORDINATOR, "state", FleetState(classes=classes))
    code, text, data = look(capsys, desk)
    assert code == 0 and "not labels" in text and "still included: =cat" in text
    assert lines(text)[-3:] == ["fox 13 17", "=cat (dropped) 0 3", "unknown 6 6"]
    assert "Events 19 in the last 24 hours, 26 in all" in lines(text)
    assert data["counts"]["by_node"]["a"]["in_all"] == {"fox": 10, "=cat": 3, "unknown": 6}
    assert [node["recent_events"] for node in data["nodes"]] == [12, 7]

    sections, samples = shown(desk)
    plotted = {trace["name"]: trace["y"] for trace in sections["Events over time"]["figure"]["data"]}
    assert plotted == {"=cat (dropped)": [3, None, None], "fox": [4, 3, 10], "unknown": [None, None, 6]}
    assert [trace["y"] for trace in sections["Events by node"]["figure"]["data"]] == [[3, None], [10, 7], [6, None]]
    assert "# TYPE sunfed_node_events gauge" in samples
    assert 'sunfed_node_events{class="fox",node="a"} 10.0' in samples
    assert 'sunfed_node_recent_events{class="fox",node="a"} 6.0' in samples

    for _ in range(2):  # the second time, it must know the table for its own
        assert sunfed(capsys, "report", desk.folder, "--out", tmp_path / "out")[0] == 0
    rows = read_csv(tmp_path / "out/counts.csv")
    hours = [datetime.fromisoformat(row.pop("hour")) for row in rows]
    assert all(hour.tzinfo for hour in hours)
    assert [(time.time() - hour.timestamp()) // HOUR_S for hour in hours] == [24, 24, 23, 0, 0, 0]
    assert [",".join(row.values()) for row in rows] == [
        "a,'=cat,3",
        "a,fox,4",
        "a,fox,3",
        "a,fox,3",
        "a,unknown,6",
        "b,fox,7",
    ]


def test_a_wrong_clock_or_an_absurd_count_spoils_nothing_else(desk, capsys):
    desk.report("a", station=STATION)
    desk.count("a", {-100: {"fox": 1 << 53}, 1: {"fox": 2}, int(time.time() // HOUR_S): {"fox": 1}})
    _, text, data = look(capsys, desk)
    assert data["counts"]["last_24_hours"]["fox"] == 2 and data["counts"]["in_all"]["fox"] == 10**9 + 3
    assert "Check the clocks of a" in text and data["nodes"][0]["state"] == "awake"
    assert [trace["y"] for trace in shown(desk)[0]["Events over time"]["figure"]["data"]] == [[2]]


def test_a_look_reads_one_day_of_a_long_history(desk, monkeypatch):
    desk.count("a", {ago: {"fox": 1} for ago in range(1000)})
    desk.commit()
    read, unpack = [], msgpack.unpackb
    monkeypatch.setattr(msgpack, "unpackb", lambda data: read.append(1) or unpack(data))
    with opened(desk.state) as fleet:
        counts = overview.overview(fleet).facts["counts"]
    assert (counts["last_24_hours"]["fox"], counts["in_all"]["fox"]) == (24, 1000) and len(read) < 50


@pytest.mark.parametrize(
    ("change", "problems", "sample"),
    [
        ({}, [], 'camera_quiet{node="pole"} 0.0'),
        ({"is_quiet": True}, ["No frames from the camera: pole"], 'camera_quiet{node="pole"} 1.0'),
        ({"free_bytes": 6 * 10**9}, ["Disk nearly full: pole"], 'disk_filling{node="pole"} 1.0'),
        ({"disk_bytes": 10**12}, [], 'disk_filling{node="pole"} 0.0'),
        ({"fault": "no folder"}, ["Station fault on pole: no folder"], 'station_fault{node="pole"} 1.0'),
    ],
)
def test_a_stations_problems_show_on_the_coordinator_and_on_the_node(desk, capsys, tmp_path, change, problems, sample):
    desk.report("pole", ago_s=600, station=STATION.changed(**change))
    code, text, data = look(capsys, desk)
    assert (code, data["problems"]) == (len(problems), problems) and "pole 15 min ago 11111111" in lines(text)[-1]
    assert f"sunfed_node_{sample}" in shown(desk)[1]

    store, status = Store(tmp_path / "node"), STATUS.changed(station=STATION.changed(**change))
    store.save("pole", JOURNAL, OutboxCursor(identity=1, status=status, status_s=desk.clock.now_s()))
    store.save("@clock", "mark", desk.clock.mark())
    store.commit()
    with run_lock.announced(tmp_path / "node"):
        view = node_status.overview(store, tmp_path / "node", "pole")
    assert view.problems == problems and "Last frame 5 min ago" in lines("\n".join(status_view.lines(view)))
    store.close()


def test_an_old_model_is_a_problem_only_after_hours_awake(desk, capsys):
    for number, (ago_s, model) in enumerate([(2 * DAY_S, OLD_MODEL), (10 * HOUR_S, "3" * 64), (60, MODEL)], 1):
        desk.round(number, ago_s, model=model)
    desk.adopt("fox", round_=3)
    desk.report("current", rows=[HOUR] * 8, station=STATION)
    desk.report("stuck", rows=[HOUR] * 8, station=STATION.changed(model=OLD_MODEL))
    desk.report("woken", rows=[HOUR], station=STATION.changed(model=OLD_MODEL))
    desk.report("fetching", rows=[HOUR] * 8, station=STATION.changed(model="3" * 64))
    desk.report("new", station=STATION.changed(model=None))
    code, text, data = look(capsys, desk)
    assert (code, data["problems"]) == (1, ["Not getting the adopted model: stuck"])
    assert {node["name"]: node["station"]["model_round"] for node in data["nodes"]} == {
        "stuck": 1, "current": 3, "fetching": 2, "new": None, "woken": 1
    }  # fmt: skip
    assert "round 1, behind for 10 h" in text and "round 3, adopted" in text and "none yet, behind" in text


def test_the_desk_shows_its_labels_its_fault_and_what_a_spot_check_is(desk, capsys):
    desk.adopt("fox", "Fox")
    desk.report("pole", station=STATION)
    desk.site("pole", (), samples=0, serves=True)
    checks = {"pole": {"fox": (8, 8), "Fox": (2, 1)}}
    labels = Labels(by_class={"fox": 5, "Fox": 3}, generation=MODEL, spot_checks=checks, checked_model=MODEL)
    desk.store.save(COORDINATOR, "desk", Desk(labels=labels, waiting=4))
    code, text, data = look(capsys, desk)
    assert code == 0 and data["validation_by_site"]["pole"]["value"] == 0.75 and data["spot_checked_sites"] == ["pole"]
    for said in ("8 pictures of 2 classes, and 10 spot checks", "4 pictures", "'Fox' and 'fox'", "pole rests on spot"):
        assert said in text
    assert "nodes' figure" not in text
    desk.store.save(COORDINATOR, "desk", Desk(fault="train has gone", unused="nodes hold shards"))
    code, _, data = look(capsys, desk)
    assert data["counts"] == {}  # `compare` would take a null for a missing number
    assert code == 1 and "train has gone" in data["problems"][0] and "nodes hold shards" in data["notes"][0]


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_the_alert_on_a_class_fires_on_a_rise_and_not_on_a_fall_or_a_gap(tmp_path):
    series = {"first": "_x9 2 2", "rose": "5x8 8 8", "fell": "5x8 3 3", "gap": "5 _x8 5 5", "steady": "5x10"}
    alerts = [
        {
            "exp_labels": {"severity": "info", "class": "fox", "node": node},
            "exp_annotations": {"summary": f"The model counted {more} more of fox at {node}."},
        }
        for node, more in (("first", 2), ("rose", 3))
    ]
    test = {
        "interval": "30m",
        "input_series": [
            {"series": f'sunfed_node_events{{class="fox",node="{node}"}}', "values": values}
            for node, values in series.items()
        ],
        "alert_rule_test": [{"eval_time": "5h", "alertname": "ClassCountRose", "exp_alerts": alerts}],
    }
    path = tmp_path / "test.yml"
    path.write_text(json.dumps({"rule_files": [str(ALERTS)], "evaluation_interval": "30m", "tests": [test]}))
    done = subprocess.run(["promtool", "test", "rules", path], text=True, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
