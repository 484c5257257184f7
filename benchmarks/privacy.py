"""What real uploads reveal, and what noise costs. DIR holds CIFAR-10 as train/<class>/ and test/<class>/.

    python benchmarks/privacy.py attacks DIR [--model NAME] [--features FILE.npz]
    python benchmarks/privacy.py accuracy DIR [KEY=VALUE...] [--trace FILE]

`attacks` computes the training pictures' features once, and keeps them in FILE if one is given. Nodes then run their
real jobs on some of them, with the system's noise, and each test reads only what a node would send. `accuracy` emulates
five nodes of two classes, each with `privacy.epsilon`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np

from sunfed.config.methods import Recipe
from sunfed.config.task import TaskSettings, WorkerConfig
from sunfed.learning.jobs.runner import JobRunner
from sunfed.protocol.jobs import Create
from sunfed.storage.blobs import Blobs
from sunfed.tensors.moments import Moments
from sunfed.tensors.sketch import Sketch
from sunfed_coordinator.aggregation.publishing import publish_pretrained
from sunfed_emulator.run import emulate
from sunfed_emulator.scenario import load_scenario
from support.feature_nodes import FeatureNode

SIZES = (32, 200, 500, 3000)  # samples in each of a node's two classes
NODES, TRIED = 3, 500  # in each row; members and outsiders that are tested on each
RIDGE = 0.01
COLUMNS = ("Second moments", "Span", "Matched", "Class mean", "After a lost state")


def features_of(data, model, folder):
    config = WorkerConfig(task=TaskSettings(name="folder", data=data, model=model), folder=str(folder))
    runner = JobRunner(config, Blobs(folder / "blobs"))
    created, context = runner.run(Create(recipe=Recipe(course="staged"))), runner.context
    weights = context.backbone(publish_pretrained(context.blobs, context.read(created.weights.digest), False).held())
    backbone, pictures = publish_pretrained(context.blobs, weights, True).held(), context.dataset("train")
    rows, weights = np.arange(len(pictures.labels)), context.backbone(backbone)
    batches = context.extractor.features(created.card, backbone.model, lambda: weights, pictures, rows)
    read, values = map(np.concatenate, zip(*batches, strict=True))
    return {"x": values.astype(np.float16), "y": pictures.labels[read]}


def auc(scores, is_member):
    """Ties count half."""
    return float(np.mean(np.sign(scores[is_member][:, None] - scores[~is_member])) + 1) / 2


def lengths(covariance, vectors):
    """Squared, by Mahalanobis."""
    ridge = RIDGE * covariance.diagonal().mean() * np.eye(len(covariance))
    return np.sum(vectors * np.linalg.solve((covariance + ridge).astype(np.float32), vectors.T).T, axis=1)


def covariance_of(sketch):
    return sketch.directions.T @ sketch.directions + np.diag(sketch.rest)


def cosines(vectors, others):
    return np.sum(vectors * others, axis=-1) / np.linalg.norm(vectors, axis=-1) / np.linalg.norm(others, axis=-1)


def upload(values, labels, epsilon):
    with tempfile.TemporaryDirectory() as folder:
        return FeatureNode(Path(folder), values, labels, epsilon=epsilon).upload()


def attack(values, labels, size, epsilon, random):
    """The node has classes 0 and 1. The tester has the pictures in question, and others like them."""
    by_class = [random.permutation(np.flatnonzero(labels == label)) for label in (0, 1)]
    tried = min(size, TRIED // 2)
    cuts = (0, size), (0, tried), (size, size + TRIED // 2), (size + TRIED // 2, None)
    own, members, outsiders, known = (np.concatenate([rows[slice(*cut)] for rows in by_class]) for cut in cuts)
    if not (sent := upload(values[own], labels[own], epsilon)) or len(sent.classes) < 2:
        return None
    if len(known) < 2 * values.shape[1]:  # too few for a covariance
        known = np.concatenate([known, np.flatnonzero(labels > 1)])
    names = tuple(map(str, range(labels.max() + 1)))
    population, asked = Moments.of(values[known], labels[known], names), np.concatenate([members, outsiders])
    centres, means = population.sums / population.counts[:, None], sent.means[np.argsort(sent.classes)]
    vectors, is_member = (values[asked] - centres[labels[asked]]).astype(np.float32), np.isin(asked, members)
    under_node = lengths(covariance_of(sent), vectors)
    alike = Sketch.of(population, rank=len(sent.directions))
    span = np.linalg.qr(np.concatenate([sent.directions, sent.means]).T)[0]
    scores = (
        lengths(population.scatter() / len(known), vectors) / under_node,
        np.linalg.norm(values[asked] @ span, axis=1) / np.linalg.norm(values[asked], axis=1),
        lengths(covariance_of(alike), vectors) / under_node,
        cosines(vectors, (means - centres[:2])[labels[asked]]),
    )
    grown = np.append(own, outsiders[0])  # of the first class
    again = upload(values[grown], labels[grown], epsilon)
    first, second = (it.means[it.classes.index("0")] for it in (sent, again))
    return [*(auc(it, is_member) for it in scores), cosines(second - first, values[outsiders[0]] - centres[0])]


def attacks(options):
    if options.features and options.features.exists():
        found = np.load(options.features)
    else:
        with tempfile.TemporaryDirectory() as folder:
            found = features_of(options.data, options.model, Path(folder))
        if options.features:
            np.savez(options.features, **found)
    values, labels = found["x"].astype(np.float32), found["y"]
    print("| | Samples a class |", " | ".join(COLUMNS), "|\n" + "|---" * (2 + len(COLUMNS)) + "|")
    for name, epsilon in (("Default", None), ("ε = 4", 4.0)):
        for size in (size for size in SIZES if size + TRIED <= np.bincount(labels).min()):
            rows = []
            for node in range(NODES):
                shifted = (labels - 2 * node) % (labels.max() + 1)
                rows.append(attack(values, shifted, size, epsilon, np.random.default_rng(node)))
            cells = (
                [f"{round(it, 2) + 0:.2f}" for it in np.mean(rows, axis=0)]
                if all(rows)
                else ["sends nothing"] + [""] * 4
            )
            print(f"| {name} | {size:,} |", " | ".join(cells), "|", flush=True)


def accuracy(options):
    print("| ε | Accuracy | Shown to the operator | MB sent up |\n|---|---|---|---|")
    for epsilon in (4, 1):
        settings = [f"task.data={options.data}", "task.name=folder", f"task.model={options.model or ''}", "days=3"]
        settings += [f"privacy.epsilon={epsilon}", f"solar.trace={options.trace}", *options.settings]
        with tempfile.TemporaryDirectory() as folder:
            facts = emulate(load_scenario("solar-cifar10", settings), Path(folder, "run"), report=False)
        low, high = facts["validation_low"], facts["validation_high"]
        shown = f"{facts['validation']:.1%} ({low:.1%} to {high:.1%})"
        print(f"| {epsilon} | {facts['accuracy']:.1%} | {shown} | {facts['bytes_up'] / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("attacks", "accuracy"))
    parser.add_argument("data")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--model")
    parser.add_argument("--features", type=Path)
    parser.add_argument("--trace", default="synthetic")
    arguments = parser.parse_args()
    {"attacks": attacks, "accuracy": accuracy}[arguments.part](arguments)
