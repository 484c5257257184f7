"""Four sites with all classes and different looks, on mains and with energy from hours 0, 1, 5 and 25.

python benchmarks/sites.py CIFAR [IMAGES_OF_A_CLASS_AT_A_SITE]
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from learning import sunfed

from sunfed.runtime.model import Model
from sunfed_coordinator.report.accuracy import Figure
from support import field_fleets

LOOKS = {
    "day": lambda image: image,
    "night": lambda image: ImageEnhance.Brightness(image.convert("L").convert("RGB")).enhance(0.4),
    "thermal": lambda image: ImageOps.colorize(ImageOps.invert(image.convert("L")), "navy", "yellow", "red"),
    "tilted and foggy": lambda image: ImageEnhance.Contrast(image.rotate(90).filter(ImageFilter.SMOOTH)).enhance(0.5),
}
FIRST_HOURS, TEST_IMAGES = (0, 1, 5, 25), 150  # of each class, which every site sees in its own way


def write_sites(cifar, folder, count):
    for at, (site, look) in enumerate(LOOKS.items()):
        for split, chosen in (("train", slice(at * count, (at + 1) * count)), ("test", slice(TEST_IMAGES))):
            for source in sorted((cifar / split).iterdir()):
                target = (folder / site if split == "train" else folder / f"{site} test") / split / source.name
                target.mkdir(parents=True)
                for path in sorted(source.iterdir())[chosen]:
                    look(Image.open(path).convert("RGB")).save(target / path.name)


def measure(folder, name, power):
    run, sites = folder / name, [str(folder / site) for site in LOOKS]
    task = ["task.name=folder", "task.data=", "task.image_px=64", "compute.threads=1"]
    settings = [*task, "days=4", "fleet.nodes=4", f"fleet.data={sites}", *power]
    sunfed("emulate", "solar-cifar10", "--out", run, *(f"--set={setting}" for setting in settings))
    sunfed("export", run, "--out", run / "exported.onnx")
    model, accuracies = Model(run / "exported.onnx", threads=1), []
    for site in LOOKS:
        images = sorted((folder / f"{site} test").glob("*/*/*"))
        guesses = zip(model.predict(*images), images, strict=True)
        accuracies.append(np.mean([guess.label == image.parent.name for guess, image in guesses]))
    shown = Figure(*field_fleets.read(run, {}).scores.overall).words()
    print(f"| {name} | {' | '.join(f'{it:.1%}' for it in (*accuracies, np.mean(accuracies)))} | {shown} |", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_sites(Path(sys.argv[1]), root, int(sys.argv[2]) if sys.argv[2:] else 100)
        print(f"| Power | {' | '.join(map(str.capitalize, LOOKS))} | All | Shown |\n|{'---|' * (len(LOOKS) + 3)}")
        measure(root, "Mains", ["budget.rule=mains"])
        measure(root, "Late", field_fleets.sun_settings(root, [(hour, 999) for hour in FIRST_HOURS]))
