import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from sunfed.config.methods import Recipe
from sunfed.config.task import ComputeSettings
from sunfed.data.dataset import Architecture, Arrays
from sunfed.data.images import ImageFolder, ImageReader
from sunfed.protocol.model_card import ModelCard, Size
from sunfed.runtime import perceptron
from sunfed.tensors import head
from sunfed.tensors.codec import CLASSES, fingerprint, pack_names
from support import tiny_models

CPU = ComputeSettings(device="cpu", threads=1)


def trained(card, backbone, data, features, **more):
    """A model with a ridge head, and the true features of its data."""
    mean, scale = features.mean(axis=0), 1 / (features.std(axis=0) + 0.01)
    standard, targets = (features - mean) * scale, np.eye(len(data.classes))[data.labels]
    weight = np.linalg.solve(standard.T @ standard + 10 * np.eye(len(mean)), standard.T @ targets).T
    fitted = {head.MEAN: mean, head.SCALE: scale, head.WEIGHT: weight, head.BIAS: targets.mean(axis=0)}
    fitted = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in fitted.items()}
    model = backbone | fitted | {CLASSES: pack_names(data.classes)}
    job = (card, fingerprint(backbone), lambda: backbone)
    rows = np.arange(len(features))
    return SimpleNamespace(card=card, model=model, job=job, data=data, rows=rows, features=features, **more)


@pytest.fixture(scope="session")
def table():
    random = np.random.default_rng(0)
    labels = np.arange(300) % 3
    inputs = (2 * np.eye(6)[labels] + 0.4 * random.standard_normal((300, 6))).astype(np.float32)
    backbone = {}
    for at, shape in ((0, (24, 6)), (2, (16, 24))):
        backbone[f"backbone.{at}.weight"] = (random.standard_normal(shape) / shape[1] ** 0.5).astype(np.float32)
        backbone[f"backbone.{at}.bias"] = (0.1 * random.standard_normal(shape[0])).astype(np.float32)
    card = ModelCard(
        task="urban",
        architecture="mlp",
        arguments=json.dumps({"widths": [6, 24, 16]}),
        features=16,
        sizes=(Size(prune=0, macs=528, values=568),),
    )
    features = perceptron.activations(perceptron.layers(backbone), inputs)[-1]
    return trained(card, backbone, Arrays(["calm", "=busy", "jam"], labels, inputs), features, inputs=inputs)


@pytest.fixture(scope="session")
def shared_engine(tmp_path_factory):
    from sunfed.learning.torch_backend.engine import Engine

    return Engine(CPU.changed(precision="float32"), tmp_path_factory.mktemp("engine"))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory, shared_engine):
    """Gives the tiny model of that kind."""
    import torch

    from sunfed.learning.features.runtimes import load_backbone
    from sunfed.learning.torch_backend.batches import BatchLoader
    from sunfed.learning.torch_backend.creation import create

    root = tmp_path_factory.mktemp("pictures")
    folder = tiny_models.write_images(root / "data", train=16, test=0) / "train"
    data = ImageFolder(folder, ImageReader())

    @cache
    def make(kind="resnet"):
        design = Architecture(str(tiny_models.write_model(root / kind, kind)), image_px=tiny_models.IMAGE_PX)
        card, model = create("folder", design, data.classes, Recipe(course="staged", prune=(0.0,)), seed=0)
        backbone = {name: tensor for name, tensor in model.items() if name.startswith("backbone.")}
        network, mode = load_backbone(shared_engine, card, backbone)
        ((_, inputs),) = BatchLoader(data, card, mode).batches(np.arange(64), 64)
        with torch.no_grad():
            features = network.backbone.eval()(inputs).numpy()
        return trained(card, backbone, data, features, folder=folder)

    return make


@pytest.fixture
def extractor(tmp_path, shared_engine):
    """Gives an extractor as a newly started process has it, with its files in a folder of that name."""
    from sunfed.learning.features.extractor import Extractor

    return lambda name="work", settings=CPU, engine=shared_engine: Extractor(lambda: engine, settings, tmp_path / name)
