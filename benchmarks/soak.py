"""Real processes over TLS, unbroken and under `kill -9`: `python benchmarks/soak.py [ROUNDS [KILLS [SEED]]]`.

Every node trains in every round, so the two runs should end with the very same model.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from sunfed.protocol.history import Contribution, Round
from sunfed.storage.store import FILE_NAME, Store
from sunfed_coordinator.saved_model import load_state
from support.fleet_processes import EnrolledProcesses

NODES = ("node-0", "node-1", "node-2")
TASK = {"name": "digits", "dirichlet": 0.5}
TRIAL = {
    "task": TASK,
    "selection": {"rule": "all"},
    "recipe": {"course": "fedavg", "epochs": 1, "batch": 32, "prune": 0.0, "int8": True, "distill": False},
    "round": {"first_nodes": len(NODES), "gather_s": 3600},
}
PATIENCE_S = 900


def rounds_done(fleet: EnrolledProcesses) -> int:
    if not (fleet.folder / "coordinator/state" / FILE_NAME).exists():
        return 0
    with closing(Store(fleet.folder / "coordinator/state")) as store:
        return next((row.record["number"] for row in store.newest(Round, most=1)), 0)


def footprint(fleet: EnrolledProcesses, name: str) -> str:
    process, sizes = psutil.Process(fleet.running[name].pid), Counter[bool]()
    for path in (fleet.folder / name / "state").rglob("*"):
        with suppress(FileNotFoundError):
            sizes[path.name.startswith(FILE_NAME)] += path.stat().st_size
    tree = [process, *process.children()]
    memory = " + ".join(f"{member.memory_info().rss / 1e6:.1f}" for member in tree)
    return (
        f"{name} {memory} MB, {sum(member.num_fds() for member in tree)} descriptors, "
        f"files {sizes[False] / 1e6:.2f} MB, database {sizes[True] / 1e6:.2f} MB"
    )


def run(rounds: int, kills: int, rng: random.Random) -> None:
    with tempfile.TemporaryDirectory() as folder, EnrolledProcesses(folder) as fleet:
        start_s, killed = time.monotonic(), Counter[str]()
        fleet.broker()
        fleet.coordinator(**TRIAL, rounds=rounds)
        for index, name in enumerate(NODES):
            fleet.agent(name, task=TASK, shard={"index": index, "of": len(NODES)})

        def reach(number: int) -> None:
            fleet.wait_for(lambda: rounds_done(fleet) >= number, PATIENCE_S)

        for number in [] if kills else [rounds * tenths // 10 for tenths in (1, 3, 5, 7, 9)]:
            reach(number)
            print(f"  round {number:4}: {footprint(fleet, 'coordinator')}; {footprint(fleet, NODES[0])}", flush=True)
        # Several kills may fall on one round, and so hit a process that is starting or a fleet that is recovering.
        for number in sorted(rng.choices(range(rounds * 97 // 100), k=kills)):
            reach(number)
            time.sleep(rng.uniform(0, 0.3))
            name = rng.choice([rng.choice(NODES), rng.choice(NODES), "coordinator", "coordinator", "broker"])
            if fleet.running[name].poll() is None:
                killed[name.partition("-")[0]] += 1
                fleet.kill(name)
                fleet.start(name)
        fleet.wait_for(lambda: fleet.running["coordinator"].poll() is not None, PATIENCE_S)

        history, updates = fleet.history("coordinator", Round), fleet.history("coordinator", Contribution)
        model = load_state(fleet.folder / "coordinator/state").progress.adopted.weights.model
        tracebacks = sum(fleet.log(name).count("Traceback") for name in fleet.running)
        print(
            f"{killed.total()} kills {dict(killed)}: {len(history)} rounds, {len(updates)} updates "
            f"({len({(update.node, update.round) for update in updates})} distinct), "
            f"accuracy {history[-1].accuracy:.4f}, model {model[:12]}, {tracebacks} tracebacks, "
            f"{time.monotonic() - start_s:.0f} s",
            flush=True,
        )
        for row in history:
            if row.updates < len(NODES):
                print(f"  round {row.number} had {row.updates} updates: {row.note}")


def main(rounds: int = 1000, kills: int = 200, seed: int = 0) -> None:
    with ThreadPoolExecutor() as pool:
        for job in [pool.submit(run, rounds, count, random.Random(seed)) for count in (0, kills)]:
            job.result()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
