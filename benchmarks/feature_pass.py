"""The feature pass against a plain float32 PyTorch loop: images per CPU second, and what rounding does to a head.

    OMP_NUM_THREADS=1 python benchmarks/feature_pass.py DIR [--model NAME] [--px 128] [--images 4000]

DIR holds train/<class>/. Test images are never read: accuracy is cross-validated on the training images.
Both loops read the same files and give the same features.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from sunfed.learning.batches import Feed
from sunfed.learning.compute import Mode
from sunfed.learning.creation import create
from sunfed.learning.data import Design, ranks_in_class
from sunfed.learning.engine import Engine
from sunfed.learning.extractor import Extractor
from sunfed.learning.forwards import load_backbone
from sunfed.learning.images import ImageFolder, ImageReader
from sunfed.methods import Recipe
from sunfed.runtime.arrays import disagreement
from sunfed.task import ComputeSettings

FOLDS, RIDGE, PLAIN_BATCH = 5, 1000, 32


def accuracies(fitted_on: np.ndarray, used_on: list[np.ndarray], labels: np.ndarray) -> list[float]:
    """Cross-validate a ridge head."""
    right = np.zeros(len(used_on))
    for fold in range(FOLDS):
        held = ranks_in_class(labels) % FOLDS == fold
        mean, std = fitted_on[~held].mean(axis=0), fitted_on[~held].std(axis=0) + 1e-6
        standard, targets = (fitted_on[~held] - mean) / std, np.eye(labels.max() + 1)[labels[~held]]
        weight = np.linalg.solve(standard.T @ standard + RIDGE * np.eye(len(mean)), standard.T @ targets)
        right += [(((it[held] - mean) / std @ weight).argmax(axis=1) == labels[held]).sum() for it in used_on]
    return (right / len(labels)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="resnet18.tv_in1k")
    parser.add_argument("--px", type=int, default=128)
    parser.add_argument("--images", type=int, default=4000)
    arguments = parser.parse_args()

    def listed() -> ImageFolder:  # anew for each loop, so that neither finds images already decoded
        return ImageFolder(arguments.data / "train", ImageReader())

    data = listed()
    rows = np.flatnonzero(ranks_in_class(data.labels) < arguments.images // len(data.classes))
    design = Design(arguments.model, image_px=arguments.px)
    card, model = create("folder", design, data.classes, Recipe(course="staged", prune=(0.0,)), seed=0)
    backbone = {name: tensor for name, tensor in model.items() if name.startswith("backbone.")}
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(ComputeSettings(), Path(folder))
        start_s = time.process_time()
        extractor = Extractor(lambda: engine, ComputeSettings(), Path(folder))
        way = extractor.ready(card, "first", lambda: backbone).way
        ready_s = time.process_time()
        ours = np.concatenate([it for _, it in extractor.features(card, "first", lambda: backbone, data, rows)])
        ours_s = time.process_time() - ready_s

        plain_engine = Engine(ComputeSettings(device="cpu", precision="float32"), Path(folder))
        network = load_backbone(plain_engine, card, backbone)[0].backbone.eval()
    Mode("cpu").place(network)
    feed, before_s = Feed(listed(), card, Mode("cpu")), time.process_time()
    with torch.no_grad():
        plain = np.concatenate([network(inputs).numpy() for _, inputs in feed.batches(rows, PLAIN_BATCH)])
    plain_s = time.process_time() - before_s

    print(f"{arguments.model} at {arguments.px} px, {len(rows)} images, {torch.get_num_threads()} threads")
    print(f"plain float32 loop: {len(rows) / plain_s:.0f} images per CPU s")
    print(f"{way}: {len(rows) / ours_s:.0f} images per CPU s ({plain_s / ours_s:.1f}x)")
    print(f"set-up, once: {ready_s - start_s:.1f} CPU s; disagreement with float32: {disagreement(ours, plain):.3f}")
    labels = data.labels[rows]
    # Nodes hold two classes each, and every other node uses the faster way: a head could learn that as the class.
    mixed = np.where((labels // 2 % 2 == 0)[:, None], ours, plain)
    print(f"{'head fitted on':20}{'used on float32':>18}{'used on ours':>15}")
    for name, features in {"float32": plain, "ours": ours, "nodes of both kinds": mixed}.items():
        on_plain, on_ours = accuracies(features, [plain, ours], labels)
        print(f"{name:20}{on_plain:18.2%}{on_ours:15.2%}")


if __name__ == "__main__":
    main()
