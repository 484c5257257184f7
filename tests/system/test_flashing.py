"""A backbone goes from a real coordinator to a real agent by file, while the test listens on its broker."""

import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import paho.mqtt.client as mqtt

from sunfed.protocol import messages
from sunfed.protocol.history import Contribution
from sunfed.protocol.jobs import Held
from sunfed.storage import backbone_file
from sunfed.storage.blobs import Blobs
from sunfed_coordinator.saved_model import load_state
from support.fleet_processes import Processes, needs_mosquitto

# The workers need no torch, since only what travels matters here.
STAND_IN = f"""
import pathlib, sys
sys.path.append({str(Path(__file__).parents[1])!r})
from simulation.harness.stand_ins import StandIn
from sunfed.ipc.worker import Worker
from sunfed.storage.blobs import Blobs
blobs = pathlib.Path(sys.argv[-1]).parent / "state" / "blobs"
Worker.run = lambda _worker, job: StandIn("any", Blobs(blobs), True, ("a", "b")).run(job)
"""


@contextmanager
def chunks_by_node(port):
    chunks, client = defaultdict(set), mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)

    def note(_client, _data, message):
        if isinstance(heard := messages.decode(message.payload), messages.Chunk):
            chunks[message.topic.rpartition("/")[2]].add(heard.digest)

    client.on_message = note
    client.connect("127.0.0.1", port)
    client.subscribe("#")
    client.loop_start()
    try:
        yield chunks
    finally:
        client.disconnect()
        client.loop_stop()


def export(*words):
    return subprocess.run([sys.executable, "-m", "sunfed_cli", "export", *words], capture_output=True, text=True)


@needs_mosquitto
def test_a_flashed_node_works_with_no_backbone_on_the_link_and_a_stale_one_downloads_it(tmp_path):
    with Processes(tmp_path) as fleet:
        fleet.preludes = dict.fromkeys(("coordinator", "fresh", "stale"), STAND_IN)
        fleet.broker()
        fleet.coordinator(round={"first_nodes": 2})
        backbone = fleet.wait_for(lambda: load_state(tmp_path / "coordinator/state").progress, 60).backbone
        fresh, stale = tmp_path / "fresh", tmp_path / "stale"
        fresh.mkdir()
        stale.mkdir()
        done = export(tmp_path / "coordinator", "--backbone", "--out", fresh)
        assert done.returncode == 0, done.stderr
        other = Blobs(tmp_path / "other")
        (stale / "backbone.bin").write_bytes(
            backbone_file.pack(Held(model="a" * 64, blob=other.put(b"old").digest), other)
        )

        with chunks_by_node(fleet.port) as chunks:
            for name in ("fresh", "stale"):
                fleet.agent(name)
            fleet.wait_for(
                lambda: {row.node for row in fleet.history("coordinator", Contribution)} == {"fresh", "stale"}
            )
            fleet.wait_for(lambda: chunks["fresh"])  # its statistics, so the listener does hear it

        assert [name for name in chunks if backbone.whole.digest in chunks[name]] == ["stale"]
        assert f"The backbone in {fresh / 'backbone.bin'} is used" in fleet.log("fresh")
        assert fleet.log("stale").count(f"{stale / 'backbone.bin'} is ignored") == 1
        assert (fresh / "backbone.bin").exists() and (stale / "backbone.bin").exists()


def test_a_coordinator_that_has_never_run_has_no_backbone_to_export(tmp_path):
    (tmp_path / "coordinator.toml").touch()
    done = export(tmp_path, "--backbone")
    assert (done.returncode, "Start its coordinator once" in done.stderr) == (2, True)
