"""A camera station needs no labels, and notices its first."""

import pytest

from sunfed.config.cost_table import load_profile
from sunfed.config.radio import Radio
from sunfed.protocol.events import Reconfigured, Run, Tick
from sunfed.protocol.jobs import DataSummary, ScanData
from sunfed_agent.node.data_watch import DataWatch
from sunfed_agent.node.machine import Node
from sunfed_agent.node.resources import NodeSetup
from sunfed_agent.node.state import DataChanged, LocalState
from sunfed_agent.power.sensor import Reading
from sunfed_agent.settings import AgentSettings


@pytest.fixture
def station(tmp_path):
    task, serving = {"name": "folder", "data": str(tmp_path)}, {"folder": str(tmp_path / "frames")}
    return AgentSettings(name="pole", power={"source": "mains"}, task=task, serving=serving)


def add(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def test_only_a_node_that_serves_and_never_had_labels_may_lack_them(station, tmp_path):
    assert not station.has_labels({})
    add(tmp_path / "train/fox/.DS_Store")
    assert not station.has_labels({})
    assert station.has_labels({"knowledge": LocalState(stock=DataSummary(classes=("fox",))).model_dump()})
    assert station.changed(serving=station.serving.changed(folder=None)).has_labels({})
    add(tmp_path / "train/fox/1.JPG")
    assert station.has_labels({})


def test_frames_beside_the_labels_start_no_scan_and_the_first_label_does(station, tmp_path):
    watch = DataWatch(station.task, has_labels=False)

    def scans_after(name):
        add(tmp_path / name)
        return len(watch.changes() + watch.changes())

    names = ("frames/1.jpg", "train/fox/notes.txt", "train/deer/1.jpg", "frames/day-2/2.jpg")
    assert [scans_after(name) for name in names] == [0, 0, 1, 0]


def test_a_node_without_labels_starts_a_worker_only_once_some_have_come(station):
    radio = Radio(**dict(station.radio))
    node = Node(NodeSetup("pole", station.budget, load_profile("orin-nano"), lambda _: radio, has_labels=False), {})

    def jobs(event):
        return [type(it.job) for it in node.handle(event, 0, Reading(None, None, None, None)) if isinstance(it, Run)]

    assert [jobs(Tick()), jobs(Reconfigured(DataChanged()))] == [[], [ScanData]]
