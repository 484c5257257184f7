from sunfed.protocol.history import Round, Turn
from support.fleet_processes import Processes, needs_mosquitto


@needs_mosquitto
def test_three_agents_and_a_coordinator_learn_over_mosquitto(tmp_path):
    task = {"name": "digits", "dirichlet": 0.5}
    with Processes(tmp_path) as fleet:
        fleet.broker()
        fleet.coordinator(task=task, round={"first_nodes": 3}, recipe={"learning_rate": 0.003}, rounds=12)
        for index in range(3):
            trace = {"power": {"source": "trace", "start_charge": 1.0}, "solar": {"cloudiness": 0}}
            fleet.agent(f"node-{index}", task=task, shard={"index": index, "of": 3}, **trace if index else {})
        fleet.wait_for(lambda: fleet.running["coordinator"].poll() is not None)

        assert fleet.running["coordinator"].returncode == 0, fleet.log("coordinator")
        rounds = fleet.history("coordinator", Round)
        assert [row.number for row in rounds] == list(range(1, 13))
        assert all(row.updates == 3 for row in rounds)
        assert rounds[0].accuracy + 0.1 < rounds[-1].accuracy > 0.85
        assert {turn.work for turn in fleet.history("node-1", Turn)} == {"train", "check"}


def test_an_agent_with_awake_hours_starts_again_when_local_time_changes(tmp_path):
    with Processes(tmp_path) as fleet:
        fleet.preludes["pole"] = """
import os
from sunfed.clock import Clock
shifts_s = iter([] if os.environ.get("SUMMER") else [0])
os.environ["SUMMER"] = "1"
Clock.behind_local_s = lambda _clock: next(shifts_s, 3600)
"""
        fleet.agent("pole", budget={"awake_hours": "06-20"})
        fleet.wait_for(lambda: fleet.log("pole").count("Node pole, release") == 2)
        assert "Local time has changed" in fleet.log("pole")
