"""Serving inside the real `sunfed agent`."""

import csv
from contextlib import closing

from sunfed.data.tasks import open_task
from sunfed.protocol.history import Turn
from sunfed.storage.store import Store
from sunfed_agent.serving import predict
from sunfed_agent.settings import AgentSettings
from support.fleet_processes import Processes, needs_mosquitto


@needs_mosquitto
def test_a_node_that_sits_out_serves_and_one_that_does_not_serve_downloads_no_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # a socket's path must be short
    bench = AgentSettings(name="a", power={"source": "mains"}, state_dir=str(folder)).worker_config()
    digits = open_task(bench).load("test")
    (incoming := folder / "incoming").mkdir()
    (incoming / "digits.csv").write_text("\n".join(",".join(map(str, row)) for row in digits.inputs[:20]))
    serving = {"folder": str(incoming), "socket": str(folder / "socket"), "poll_s": 0.1}
    results, never = folder / "serving" / "state" / "predictions.csv", {"rule": "never", "rest_s": 0.2}
    with Processes(folder) as fleet:
        fleet.broker()
        fleet.coordinator(round={"first_nodes": 3, "gather_s": 0.2}, recipe={"course": "fedavg", "learning_rate": 0.05})
        fleet.agent("learning", budget={"pause_s": 1})
        fleet.agent("serving", budget=never, serving=serving)
        fleet.agent("idle", budget=never)
        fleet.wait_for(lambda: results.exists() and len(results.read_text().splitlines()) > 20)
        called = [prediction.label for prediction in predict(folder / "socket", *digits.inputs[:20])]
        turns = len(fleet.history("idle", Turn))
        fleet.wait_for(lambda: len(fleet.history("idle", Turn)) > turns)

    filed = [row["label"] for row in csv.DictReader(results.read_text().splitlines())]
    for labels in (filed, called):
        assert sum(label == str(truth) for label, truth in zip(labels, digits.labels[:20], strict=True)) >= 15
    assert not any(turn.work for turn in fleet.history("serving", Turn))
    with closing(Store(folder / "idle" / "state")) as store:
        assert not store.load("idle")["state"]["held"]
