import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from sunfed.config.methods import Recipe
from sunfed.config.task import TaskSettings, WorkerConfig
from sunfed.data.custom_task import OwnTask
from sunfed.data.dataset import Architecture
from sunfed.data.tasks import open_task
from sunfed.errors import InputError
from sunfed.learning.torch_backend.creation import create
from sunfed.learning.torch_backend.models import build

EXAMPLES = Path(__file__).parents[3] / "examples" / "tasks"
RECIPE = Recipe(learning_rate=0.05)
LABELS = np.arange(60) % 3
INPUTS = np.eye(3, 4)[LABELS] + np.random.default_rng(0).normal(0, 0.1, (60, 4))


def classifier():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16), nn.Dropout(0.1), nn.Linear(16, 7))


@pytest.fixture
def opened(monkeypatch):
    def open_it(model=classifier, source=(INPUTS, LABELS), **rest):
        task = OwnTask(model, source if callable(source) else lambda split, folder: source, **rest)
        monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(task=task))
        return open_task(WorkerConfig(task=TaskSettings(name="mine:task"), folder="."))

    return open_it


def start(task, recipe=RECIPE):
    data = task.load("train")
    return *create("mine:task", task.design, data.classes, recipe, 0), data


@pytest.mark.parametrize("source", [(INPUTS, LABELS), TensorDataset(torch.tensor(INPUTS), torch.tensor(LABELS))])
def test_a_plain_classifier_and_plain_data_are_enough(opened, engine, make_job, source):
    card, model, data = start(opened(source=source))
    assert (card.features, card.pretrained, data.classes) == (16, False, ("0", "1", "2"))
    after = engine.train(make_job(card, RECIPE, epochs=15), model, data, np.arange(60))[0]
    assert engine.evaluate(card, model | after, data).accuracy == 1
    assert len(set(data.stamps(np.arange(60)))) == 60


def test_the_users_loss_replaces_cross_entropy(opened, engine, make_job):
    def step(**loss):
        card, model, data = start(opened(**loss))
        return (
            engine.train(make_job(card, RECIPE, batch=60), model, data, np.arange(60))[0]["head.bias"]
            - model["head.bias"]
        )

    tripled = step(loss=lambda logits, targets: 3 * nn.functional.cross_entropy(logits, targets))
    np.testing.assert_allclose(tripled, 3 * step(), rtol=1e-3)


def test_pretrained_weights_are_loaded_by_the_coordinator_alone(opened, engine, make_job):
    loaded, recipe = [], RECIPE.changed(course="staged")
    card, model, data = start(opened(pretrained=loaded.append), recipe)
    after = engine.train(make_job(card, recipe, share=0.25), model, data, np.arange(60))[0]
    assert (card.pretrained, card.taps, len(loaded)) == (True, True, 1)
    assert after.keys() == {"backbone.0.weight", "backbone.0.bias"}


def test_a_recurrent_model_is_costed_and_trains(opened, engine, make_job):
    class Last(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(2, 8, batch_first=True)

        def forward(self, inputs):
            return self.rnn(inputs)[0][:, -1]

    card, model, data = start(opened(Last, (INPUTS.reshape(60, 2, 2), LABELS)))
    assert card.sizes[0].macs == 2 * 3 * 8 * (2 + 8) + 8 * 3
    for size in card.sizes:
        assert engine.train(make_job(card, RECIPE, prune=size.prune), model, data, np.arange(60))[2] == 60


def test_a_card_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "unasked.py").write_text("task = None")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"task\.name"):
        build(Architecture("own", '{"task": "unasked:task", "shape": [4]}'), 2)
    assert "unasked" not in sys.modules


def test_a_bad_sample_is_named_once_and_skipped(opened, caplog):
    data = opened(source=(np.where(np.arange(60)[:, None] == 1, np.nan, INPUTS), LABELS)).load("train")
    assert [data.read(np.arange(3), None)[0].tolist() for _ in range(2)] == [[0, 2]] * 2
    assert caplog.text.count("skipping sample 1") == 1


def test_a_coordinator_without_data_needs_only_the_shape(opened):
    task = opened(source=None, input_shape=(4,))
    assert not task.has("test")
    assert create("mine:task", task.design, [], RECIPE, 0)[1]["head.weight"].shape == (0, 16)
    with pytest.raises(InputError, match="input_shape"):
        _ = opened(source=None).design


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return torch.randn(4), 0


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"source": lambda split, folder: 1 / 0}, r"dataset\('train'\) failed.*ZeroDivisionError"),
        ({"source": (INPUTS, LABELS[:5])}, "Give each sample one class name"),
        ({"source": (INPUTS, LABELS / 2)}, "float64 labels"),
        ({"source": (INPUTS[:0], LABELS[:0])}, "is empty"),
        ({"source": ([*INPUTS[1:], np.zeros(5)], LABELS)}, r"sample 59 has the shape \(5,\)"),
        ({"source": Augmented(torch.zeros(60))}, "random augmentation"),
        ({"model": lambda: nn.Linear(9, 3)}, r"model\(\) on inputs of the shape \(4,\)"),
        ({"model": lambda: nn.Unflatten(1, (2, 2))}, "one vector for each sample"),
        ({"model": lambda: nn.Sequential(nn.Linear(4, 5000), nn.ReLU(inplace=True))}, "5000 features"),
        ({"model": lambda: nn.Linear(5, 3), "input_shape": (5,)}, r"takes \(5,\)"),
        ({"loss": lambda logits: 0}, "its loss failed"),
    ],
)
def test_a_fault_in_the_task_is_named(opened, engine, make_job, parts, message):
    with pytest.raises(InputError, match=message):
        card, model, data = start(opened(**parts))
        engine.train(make_job(card, RECIPE), model, data, np.arange(60))


@pytest.mark.parametrize("name", ["shapes", "vibration"])
def test_the_examples_learn(name, engine, make_job, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.setattr(sys, "path", list(sys.path))
    task, recipe = (
        open_task(WorkerConfig(task=TaskSettings(name=f"{name}:task"), folder=".")),
        Recipe(learning_rate=0.02),
    )
    data = task.load("train")
    card, model = create(f"{name}:task", task.design, data.classes, recipe, 0)
    after = engine.train(make_job(card, recipe, epochs=4), model, data, np.arange(600))[0]
    assert engine.evaluate(card, model | after, task.load("test")).accuracy > 0.8
