"""Five camera stations with no labels, and a desk that labels five frames of each a day: balanced accuracy on day 15.

    python benchmarks/cameras.py DIR [KEY=VALUE...] [--seeds 5]      # DIR holds train/<class>/ and test/<class>/

The frames' classes fall from --most to a fiftieth of that, in an order drawn for each seed, and are dealt evenly. The
desk begins with three labels of each class but the rarest. `At random` learns from every picture that it is sent, where
sunfed keeps one in five for the score. `Every label` has all the frames at the desk from the start.
"""

import argparse
import os
import statistics
import tempfile
from contextlib import closing, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np

from sunfed.frames.picking import Picker
from sunfed.protocol.history import Events, Round
from sunfed.storage.store import Store
from sunfed.units import DAY_S
from sunfed_emulator.run import emulate
from sunfed_emulator.scenario import load_scenario

NODES, FIRST_LABELS, IMBALANCE = 5, 3, 50


def lay_out(data, root, most, seed):
    """Return the frames of each class, rarest last."""
    random, counts = np.random.default_rng(seed), {}
    folders = random.permutation(sorted((data / "train").iterdir()))

    def link(paths, *places):
        for path in paths:
            for place in places:
                (folder := root / place / "train" / path.parent.name).mkdir(parents=True, exist_ok=True)
                os.symlink(path, folder / path.name)  # noqa: PTH211

    for rank, folder in enumerate(folders):
        paths = random.permutation(sorted(folder.iterdir()))
        frames = paths[FIRST_LABELS:][: round(most / IMBALANCE ** (rank / (len(folders) - 1)))]
        link(paths[:FIRST_LABELS] if rank < len(folders) - 1 else (), "desk", "everything")
        for node in range(NODES):
            link(frames[node::NODES], f"node-{node}", "everything")
        counts[folder.name] = len(frames)
    for place in "desk", "everything":
        (root / place / "test").symlink_to(data / "test")
    return counts


def at_random(picker, _first_turn, seed):
    order = np.random.default_rng(seed).permutation(len(picker._frames))
    return ((picker._frames[at], "unsure") for at in order)


def run(root, name, seed, settings, counts):
    is_full = name == "Every label"
    nodes = ",".join(f'"{root / f"node-{node}"}"' for node in range(NODES))
    own = [f"task.data={root / ('everything' if is_full else 'desk')}", f"fleet.data=[{nodes}]", f"seed={seed}"]
    own += ["days=1"] if is_full else ["review.frames_per_day=5"]
    common = ["task.name=folder", "task.model=", "fleet.labelled=false", "compute.threads=1"]
    with patch.object(Picker, "picks", at_random) if name == "At random" else nullcontext():
        facts = emulate(load_scenario("solar-cifar10", [*common, *settings, *own]), root / name, report=False)
    with closing(Store(root / name, read_only=True)) as store:
        rarest = list(counts)[-1]
        found_s = next((at_s for _, at_s, row in store.history(Round) if row.by_class.get(rarest)), np.inf)
        hours = [row.record.by_class for row in store.history(Events)]
    counted = {label: sum(hour.get(label, 0) for hour in hours) for label in (*counts, "unknown")}
    return {
        "accuracy": facts["balanced_accuracy"],
        "found_day": found_s / DAY_S,
        "unknown": counted["unknown"] / sum(counts.values()),
        "count_error": statistics.median(abs(counted[label] / count - 1) for label, count in counts.items()),
        "in_interval": (facts["validation_low"] or 0) <= facts["balanced_accuracy"] <= (facts["validation_high"] or 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--most", type=int, default=2000)
    options = parser.parse_args()
    results = {"`sunfed`": [], "At random": [], "Every label": []}
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            counts = lay_out(options.data, Path(scratch), options.most, seed)
            for name, runs in results.items():
                runs.append(run(Path(scratch), name, seed, options.settings, counts))
    print("| Labels | Balanced accuracy | By seed | Rarest class found on day | Unknown | Error of a count |")
    print("|---" * 6 + "|")
    for name, runs in results.items():
        mean = {key: statistics.fmean(it[key] for it in runs) for key in runs[0]}
        seeds, days = (
            ", ".join(f"{scale * it[key]:.1f}" for it in runs) for key, scale in (("accuracy", 100), ("found_day", 1))
        )
        print(
            f"| {name} | {mean['accuracy']:.1%} | {seeds} | {days} |",
            f"{mean['unknown']:.1%} | {mean['count_error']:.0%} |",
        )
    inside = sum(it["in_interval"] for it in results["`sunfed`"])
    print(f"\nThere are {sum(counts.values()):,} frames, and the error is that of the median class.", end=" ")
    print(f"The truth lay in the spot checks' interval in {inside} of {options.seeds} runs.")


if __name__ == "__main__":
    main()
