"""The work that `sunfed profile` times: does each kind as a round would, and says when it begins and ends."""

import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from sunfed.config.cost_table import PROFILED_PX
from sunfed.config.methods import Recipe
from sunfed.data.dataset import Architecture, Dataset
from sunfed.data.images import decode
from sunfed.ipc.profile_messages import BenchCase, BenchPlan, Measurement
from sunfed.learning.torch_backend.engine import Engine
from sunfed.learning.torch_backend.inference import Predictor
from sunfed.learning.torch_backend.models import build, count_macs
from sunfed.learning.torch_backend.to_onnx import OnnxPredictor, as_array, export, quantize
from sunfed.learning.torch_backend.training import Teacher
from sunfed.protocol.jobs import Train
from sunfed.protocol.model_card import ModelCard, Size, TrainConfig
from sunfed.tensors.codec import CLASSES, pack_names

ARCHITECTURE = "resnet18"  # with random weights, which cost what trained ones do
NAMES = ("a", "b")
PHOTOS = 64
WARM_UP_STEPS = 2

Report = Callable[[Measurement], None]


class _Photos(Dataset):
    """JPEG files that are decoded whenever they are read, as those of a dataset too large for any cache are."""

    def __init__(self, folder: Path) -> None:
        random = np.random.default_rng(0)
        self._paths = [str(folder / f"{index}.jpg") for index in range(PHOTOS)]
        for path in self._paths:
            coarse = Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8))
            coarse.resize(PROFILED_PX, Image.Resampling.BICUBIC).save(path)
        super().__init__(NAMES, np.arange(PHOTOS) % len(NAMES))

    def read(self, rows: np.ndarray, image_px: int | None) -> tuple[np.ndarray, list[np.ndarray]]:
        return rows, [decode(self._paths[row], image_px) for row in rows]


class _Stopwatch:
    """Call it between steps. It says True once the work has gone on long enough."""

    def __init__(self, case: BenchCase, macs: int, span_s: float, report: Report) -> None:
        self._begun, self._span_s, self._report = Measurement(point=case, macs=macs), span_s, report
        self._steps, self._start_s = -WARM_UP_STEPS, 0.0

    def __call__(self, _share: float = 0.0) -> bool:
        self._steps += 1
        if self._steps == 0:
            self._report(self._begun)
            self._start_s = time.perf_counter()
        if self._steps <= 0 or (time_s := time.perf_counter() - self._start_s) < self._span_s:
            return False
        self._report(self._begun.changed(samples=self._steps * self._begun.point.batch, time_s=time_s))
        return True


def _run_case(engine: Engine, data: Dataset, case: BenchCase, span_s: float, report: Report) -> None:
    architecture = Architecture(ARCHITECTURE, image_px=case.image_px)
    network = build(architecture, len(NAMES))
    model, macs = network.arrays() | {CLASSES: pack_names(NAMES)}, count_macs(network)
    sizes, scale = (Size(prune=0, macs=macs, values=0),), {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    card = ModelCard(task="profile", **architecture._asdict(), **scale, features=network.head.in_features, sizes=sizes)
    config = TrainConfig(epochs=1000, batch=case.batch)
    job = Train(card=card, weights="0" * 64, config=config, recipe=Recipe(learning_rate=1e-6), seed=0, residual=None)
    rows, stopwatch = np.arange(PHOTOS), _Stopwatch(case, macs, span_s, report)
    if case.work == "train":
        engine.train(job, model, data, np.tile(rows, 16), stopwatch)
        return
    network, loader = engine.load(card, model, data)
    forward: Teacher = Predictor(network, loader.mode)
    if case.work == "forward-int8":
        forward = OnnxPredictor(quantize(export(network), [as_array(loader.read(rows[:4])[1])]))
    for start in itertools.count(step=case.batch):
        forward(loader.read((start + np.arange(case.batch)) % PHOTOS)[1]).sum().item()  # reading waits for the GPU
        if stopwatch():
            return


def run_plan(plan: BenchPlan, report: Report) -> None:
    engine = Engine(plan.compute, Path(plan.folder))
    with tempfile.TemporaryDirectory() as folder:
        data = _Photos(Path(folder))
        for case in plan.cases:
            _run_case(engine, data, case, plan.span_s, report)
