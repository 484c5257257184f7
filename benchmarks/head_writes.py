"""Bytes written to disk for each round of the head, with a ResNet-18's features: `python benchmarks/head_writes.py`."""

import sys
import tempfile
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from sunfed.protocol.history import Round
from sunfed_coordinator.saved_model import load_state
from support import tiny_models
from support.fleet_processes import Processes

ROUNDS = 30


def main() -> None:
    with tempfile.TemporaryDirectory() as name, Processes(name) as fleet:
        tiny_models.MODELS["full"] = ("resnet18", {})
        model, data = tiny_models.write_model(Path(name, "model"), "full"), Path(name, "data")
        tiny_models.write_images(data, train=60, test=0)
        task = {"name": "folder", "model": str(model), "data": str(data), "image_px": tiny_models.IMAGE_PX}
        fleet.broker()
        fleet.coordinator(task=task, round={"first_nodes": 1}, course={"head_steps": 1000})
        fleet.agent("node", task=task, budget={"pause_s": 0.5}, compute={"precision": "float32"})

        def written(rounds: int) -> tuple[int, dict[str, int]]:
            def done() -> int:
                count = sum(row.work == "head" for row in fleet.history("coordinator", Round))
                return count * (count >= rounds)

            count = fleet.wait_for(done, patience_s=600)
            trees = {end: psutil.Process(fleet.running[end].pid) for end in ("node", "coordinator")}
            return count, {
                end: sum(it.io_counters().write_bytes for it in [root, *root.children()]) for end, root in trees.items()
            }

        (first, before), (last, after) = written(3), written(3 + ROUNDS)
        features = load_state(Path(name, "coordinator/state")).created.card.features
        for end in before:
            each_mb = (after[end] - before[end]) / (last - first) / 1e6
            print(f"{end}: {each_mb:.2f} MB a round of the head, with {features} features")


if __name__ == "__main__":
    main()
