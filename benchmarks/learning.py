"""Images on sunlight: five nodes, 15 days, accuracy on the test images.

    python benchmarks/learning.py small|resnet|default DIR [KEY=VALUE...] [--trace FILE] [--out FOLDER]

DIR holds train/<class>/ and test/<class>/, and the keys go over the scenario `solar-cifar10`. `small` sets the default
method beside the energy paper's on 500 images a class at 64 px. The others give what each stage gains and costs, with
ResNet-18 and with the default model for `folder`.
Runs that --out already holds are not done again.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sunfed.runtime.model import Model
from sunfed_coordinator.saved_model import load_state

NODES = 5
SMALL = ["task.per_class=500", "task.image_px=64"]
COSTS = {"cpu_s": ("CPU s", 1), "learning_energy_j": ("Emulated J", 1), "bytes": ("MB", 1e6)}


def sunfed(*arguments):
    """Return the command's peak memory in MB."""
    command = [sys.executable, "-m", "sunfed_cli", *map(str, arguments)]
    child = subprocess.Popen(command, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"})
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return usage.ru_maxrss / 1024


def disjoint(data, root):
    """Return the settings that deal the classes out in turn, so that no two nodes share one."""
    folders = [root / f"node-{node}" for node in range(NODES)]
    links = {root / "coordinator" / "test": data / "test"}
    for at, folder in enumerate(sorted((data / "train").iterdir())):
        links[folders[at % NODES] / "train" / folder.name] = folder
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)
    return [f"task.data={root / 'coordinator'}", f"fleet.data={json.dumps(list(map(str, folders)))}"]


def run(options, name, *settings):
    folder = options.out / name
    if not (folder / "peak_mb").exists():
        settings = [f"task.data={options.data}", f"solar.trace={options.trace}", "compute.threads=1", *settings]
        settings += [*options.settings, *(disjoint(options.data, options.out / "dealt") if options.disjoint else ())]
        peak_mb = sunfed("emulate", "solar-cifar10", "--out", folder, *(f"--set={setting}" for setting in settings))
        (folder / "peak_mb").write_text(f"{peak_mb:.0f}")
    with (folder / "rounds.csv").open() as file:
        rounds = [row | {"bytes": int(row["bytes_up"]) + int(row["bytes_down"])} for row in csv.DictReader(file)]
    facts = json.loads((folder / "summary.json").read_text())
    return folder, rounds, rounds[-1] | facts | {"day": facts["days"], "bytes": facts["bytes_up"] + facts["bytes_down"]}


def table(rows):
    print("| | Day | Accuracy |", " | ".join(title for title, _ in COSTS.values()), "|")
    print("|---" * (3 + len(COSTS)) + "|")
    for name, row in rows.items():
        costs = " | ".join(f"{float(row[key]) / unit:,.0f}" for key, (_, unit) in COSTS.items())
        print(f"| {name} | {float(row['day']):.1f} | {float(row['accuracy']):.1%} | {costs} |")


def beside_paper(options):
    *_, paper = run(options, "small-energy-adaptive", "method=energy-adaptive", *SMALL)
    _, rounds, ours = run(options, "small-sunfed", *SMALL)
    passing = next(row for row in rounds if float(row["accuracy"] or 0) > paper["accuracy"])
    table(
        {"`energy-adaptive`, at the end": paper, "`sunfed`, when it passes that": passing, "`sunfed`, at the end": ours}
    )
    shares = ", ".join(f"{float(passing[key]) / paper[key]:.1%} of its {title}" for key, (title, _) in COSTS.items())
    print(f"\n`sunfed` passes `energy-adaptive` on {shares}.")


def stages(options, *settings):
    folder, rounds, end = run(options, options.which, *settings)
    card, works = load_state(folder).created.card, [row["work"] for row in rounds]
    ends = {"Closed form": next(at for at, work in enumerate(works) if work in ("train", "head")) - 1}
    if "train" in works:
        ends["Then fine-tuning"] = works.index("check", max(at for at, work in enumerate(works) if work == "train"))
    table({name: rounds[at] for name, at in ends.items()} | {"Then the head": end})
    node_mb = end["bytes"] / len(end["by_node"]) / 1e6
    print(
        f"\n`{card.architecture}` at {card.image_px} px. A node moves {node_mb:.0f} MB on average, and the process "
        f"peaks at {(folder / 'peak_mb').read_text()} MB. The fleet shows {end['validation']:.1%} "
        f"({end['validation_low']:.1%} to {end['validation_high']:.1%})."
    )
    if options.tenth:
        tenth = run(options, f"{options.which}-tenth", *settings, "task.per_class=500")[0]
        print(f"With a tenth of the training images it peaks at {(tenth / 'peak_mb').read_text()} MB.")
    images = sorted(Path(options.data, "test").glob("*/*"))[:: options.every]
    for flags in ([], ["--int8"]) if options.export else ():
        sunfed("export", folder, "--out", folder / "exported.onnx", *flags)
        began_s, predictions = time.process_time(), Model(folder / "exported.onnx", threads=1).predict(*images)
        right = sum(guess.label == image.parent.name for guess, image in zip(predictions, images, strict=True))
        rate = len(images) / (time.process_time() - began_s)
        kind = "in INT8" if flags else "in float"
        print(f"Exported {kind}: {right / len(images):.1%} of {len(images):,} test images, {rate:.0f} a CPU second.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["small", "resnet", "default"])
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--trace", default="synthetic")
    parser.add_argument("--out", type=Path, help="the default is a temporary folder")
    parser.add_argument("--disjoint", action="store_true", help="share no class between nodes")
    parser.add_argument("--export", action="store_true", help="also export the model, and score the files")
    parser.add_argument("--tenth", action="store_true", help="also run on 5,000 images, to compare memory")
    parser.add_argument("--every", type=int, default=1, help="score them on one test image in so many")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.out = options.out or Path(scratch)
        if options.which == "small":
            beside_paper(options)
        else:
            stages(options, *(["task.name=folder", "task.model="] if options.which == "default" else []))
