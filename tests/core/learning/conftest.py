import pytest

from sunfed.config.methods import Recipe
from sunfed.config.task import ComputeSettings
from sunfed.data.dataset import Architecture
from sunfed.data.images import ImageFolder, ImageReader
from sunfed.protocol.jobs import Train
from sunfed.protocol.model_card import TrainConfig
from support.tiny_models import write_images, write_model


@pytest.fixture(scope="session")
def make_job():
    def make(card, recipe, seed=0, share=1.0, **config):
        config = TrainConfig(**{"epochs": 1, "batch": 16} | config)
        return Train(card=card, weights="0" * 64, config=config, recipe=recipe, seed=seed, residual=None, share=share)

    return make


@pytest.fixture
def engine(tmp_path):
    from sunfed.learning.torch_backend.engine import Engine

    return Engine(ComputeSettings(device="cpu", precision="float32", threads=1), tmp_path)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return ImageFolder(write_images(tmp_path_factory.mktemp("images"), train=12, test=0) / "train", ImageReader())


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {kind: write_model(tmp_path_factory.mktemp(kind), kind) for kind in ("resnet", "vit")}


@pytest.fixture(scope="session")
def created(folders, images):
    """Gives the recipe, card and model, with a random head, since a zero one passes no gradient back."""
    from functools import cache

    import numpy as np

    from sunfed.learning.torch_backend.creation import create

    @cache
    def make(kind, course):
        recipe = Recipe(course=course, learning_rate=0.01)
        card, model = create("folder", Architecture(str(folders[kind])), images.classes, recipe, 0)
        weight = np.random.default_rng(0).normal(0, 0.1, model["head.weight"].shape).astype(np.float32)
        return recipe, card, model | {"head.weight": weight}

    return make
