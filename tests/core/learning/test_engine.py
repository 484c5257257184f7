import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from sunfed.config.task import ComputeSettings
from sunfed.errors import InputError, PeerError
from sunfed.learning.schedule import epoch_orders, in_batches
from sunfed.learning.torch_backend import checkpoints, compute, training
from sunfed.learning.torch_backend.batchnorm import pairs
from sunfed.learning.torch_backend.compute import Compute, Mode
from sunfed.learning.torch_backend.engine import Engine
from sunfed.learning.torch_backend.models import Network
from sunfed.tensors.codec import fingerprint

ROWS = np.arange(48)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def plain_loop(engine, job, model, data, names):
    network, feed = engine.load(job.card, model, data)
    network.train(job.recipe.course == "fedavg")
    weights = [weight for name, weight in network.named_parameters() if name in names]
    optimiser = torch.optim.SGD(weights, job.recipe.learning_rate, job.recipe.momentum)
    for order in epoch_orders(job, len(ROWS)):
        for rows in in_batches(ROWS[order], job.config.batch):
            optimiser.zero_grad()
            functional.cross_entropy(network(feed.read(rows)[1]), torch.from_numpy(data.labels[rows])).backward()
            optimiser.step()
    return network.arrays()


def gap(found, expected, before):
    """The distance between two updates, as a share of the second."""
    apart, moved = (sum(np.square(other[name] - expected[name]).sum() for name in found) for other in (found, before))
    return (apart / moved) ** 0.5


@pytest.mark.parametrize(
    ("kind", "course", "frozen"),
    [("resnet", "fedavg", 0), ("resnet", "staged", 0), ("resnet", "staged", 3), ("vit", "staged", 2)],
)
def test_training_equals_a_plain_torch_loop(created, engine, images, make_job, kind, course, frozen):
    recipe, card, model = created(kind, course)
    job = make_job(card, recipe.changed(learning_rate=0.001), frozen=frozen)
    after, _, samples = engine.train(job, model, images, ROWS)
    assert samples == len(ROWS)
    assert gap(after, plain_loop(engine, job, model, images, after), model) < 0.01
    size = next(size for size in card.sizes if (size.prune, size.frozen) == (0, frozen))
    assert size.values == sum(tensor.size for tensor in after.values())


def test_the_papers_recipe_trains_the_head_and_batch_norm(created, engine, images, make_job):
    recipe, card, model = created("resnet", "fedavg")
    after = engine.train(make_job(card, recipe), model, images, ROWS)[0]
    assert after.keys() == model.keys() - {"classes"}
    assert all((after[name] != model[name]).any() for name in after)


@pytest.mark.parametrize(
    ("kind", "frozen", "trained"),
    [("resnet", 3, ("layer3.", "layer4.")), ("vit", 2, ("blocks.2.", "blocks.3.", "norm."))],
)
def test_frozen_stages_the_head_and_statistics_stay_put(created, engine, images, make_job, kind, frozen, trained):
    recipe, card, model = created(kind, "staged")
    network = engine.load(card, model, images)[0]
    needed_gradients = []
    first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_hook(lambda layer, _, made: needed_gradients.append(layer.training and made.requires_grad))
    after = engine.train(make_job(card, recipe, frozen=frozen), model, images, ROWS)[0]
    changed = {name for name, tensor in network.arrays().items() if (tensor != model[name]).any()}
    wanted = {name for name, _ in network.named_parameters() if name.removeprefix("backbone.body.").startswith(trained)}
    assert changed == after.keys() == wanted
    assert needed_gradients and not any(needed_gradients)
    assert 0 < next(size.frozen_macs for size in card.sizes if size.frozen == frozen) < card.sizes[0].macs
    with pytest.raises(PeerError, match="cannot be frozen"):
        engine.train(make_job(card, recipe, frozen=9), model, images, ROWS)


def test_a_result_does_not_depend_on_earlier_jobs(created, engine, images, make_job):
    recipe, card, model = created("resnet", "staged")
    everything = make_job(card, recipe, frozen=3, prune=0.3, int8=True, distill=True)
    jobs = [make_job(card, recipe), everything, make_job(card, recipe, frozen=4), make_job(card, recipe)]
    first, pruned, _, again = (engine.train(job, model, images, ROWS)[0] for job in jobs)
    assert fingerprint(first) == fingerprint(again)
    assert pruned["backbone.body.layer4.1.conv1.weight"].shape == (16, 32, 3, 3)
    assert pruned["backbone.body.layer4.1.conv2.weight"].shape == (32, 16, 3, 3)  # the features keep their width


def test_a_convolution_that_also_feeds_a_shortcut_is_not_folded():
    class Shortcut(nn.Sequential):
        def forward(self, inputs):
            raw = self[2](self[1](self[0](inputs)))
            return (self[3](raw) + raw).mean(dim=(2, 3))

    backbone = Shortcut(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    assert [pair[:2] for pair in pairs(Network(backbone, (3, 4, 4), 2))] == [(backbone[0], backbone[1])]


class PowerCutError(Exception):
    pass


def cut_late(share):
    if share > 0.6:
        raise PowerCutError


@pytest.mark.parametrize("course", ["fedavg", "staged"])
def test_a_cut_job_resumes_to_the_same_bits(created, engine, images, make_job, tmp_path, monkeypatch, course):
    monkeypatch.setattr(checkpoints, "EVERY_S", 0)
    recipe, card, model = created("resnet", course)
    job, path = make_job(card, recipe, epochs=2, distill=True, prune=0.3), tmp_path / "saved" / "checkpoint"
    expected = engine.train(job, model, images, ROWS)[0]
    with pytest.raises(PowerCutError):
        engine.train(job, model, images, ROWS, cut_late, path)
    (path.parent / ".checkpoint.123").write_bytes(b"half a write")
    shares = []
    after, _, samples = engine.train(job, model, images, ROWS, shares.append, path)
    assert (fingerprint(after), samples) == (fingerprint(expected), len(ROWS))
    assert shares == [3 / 6, 4 / 6, 5 / 6]
    assert not list(path.parent.iterdir())


def test_another_jobs_checkpoint_or_a_damaged_one_is_ignored(created, engine, images, make_job, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "EVERY_S", 0)
    recipe, card, model = created("vit", "staged")
    job, path = make_job(card, recipe, batch=8, frozen=3), tmp_path / "checkpoint"
    with pytest.raises(PowerCutError):
        engine.train(job, model, images, ROWS, cut_late, path)
    good = path.read_bytes()
    flipped = good[:5000] + bytes([good[5000] ^ 1]) + good[5001:]
    cases = [(job, ROWS, good), (job.changed(seed=1), ROWS, good), (job, ROWS[::-1], good)]
    shares = []
    for other, rows, content in [*cases, (job, ROWS, good[:-9]), (job, ROWS, flipped)]:
        path.write_bytes(content)
        engine.train(other, model, images, rows, lambda share: shares.append(share) or True, path)
    assert shares == [3 / 6, 1 / 6, 1 / 6, 1 / 6, 1 / 6]


def fail_above(network, samples, error):
    def check(_, inputs):
        if len(inputs[0]) > samples:
            raise error

    network.register_forward_pre_hook(check)


@pytest.mark.parametrize(
    "error", [RuntimeError("NVML_SUCCESS == r INTERNAL ASSERT FAILED"), torch.OutOfMemoryError("CUDA out of memory")]
)
def test_out_of_memory_retries_in_smaller_pieces(created, engine, images, make_job, caplog, error):
    recipe, card, model = created("vit", "staged")
    job = make_job(card, recipe)
    expected = engine.train(job, model, images, ROWS)[0]
    fail_above(engine.load(card, model, images)[0], 5, error)
    assert gap(engine.train(job, model, images, ROWS)[0], expected, model) < 1e-3
    assert caplog.messages == [f"Out of memory ({error}). Training goes on with {n} samples at a time" for n in (8, 4)]


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [(MemoryError(), InputError, "too little memory"), (RuntimeError("a bug"), RuntimeError, "a bug")],
)
def test_retrying_ends(created, engine, images, make_job, error, raised, message):
    recipe, card, model = created("vit", "staged")
    fail_above(engine.load(card, model, images)[0], 1, error)
    with pytest.raises(raised, match=message):
        engine.train(make_job(card, recipe, batch=15), model, images, ROWS)


def test_a_batch_too_large_for_the_memory_budget_is_split(created, engine, images, make_job, monkeypatch):
    monkeypatch.setattr(training, "ACTIVATION_BYTES", 1 << 20)
    recipe, card, model = created("vit", "staged")
    sizes = []
    engine.load(card, model, images)[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert engine.train(make_job(card, recipe, batch=48), model, images, ROWS)[2] == 48
    assert 2 < max(sizes) < 12


def test_divergence_is_named(created, engine, images, make_job):
    recipe, card, model = created("resnet", "staged")
    with pytest.raises(InputError, match="learning_rate = 10"):
        engine.train(make_job(card, recipe.changed(learning_rate=10), epochs=3), model, images, ROWS)


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "bfloat16"),
        ("cpu", "float16"),
        *(pytest.param("cuda", precision, marks=needs_gpu) for precision in ("auto", "float32", "bfloat16", "float16")),
    ],
)
@pytest.mark.parametrize("course", ["fedavg", "staged"])
def test_each_mode_gives_nearly_the_same_update(created, engine, images, make_job, tmp_path, device, precision, course):
    recipe, card, model = created("resnet", course)
    job = make_job(card, recipe, distill=True, batch=48)
    other = Engine(ComputeSettings(device=device, precision=precision), tmp_path)
    found, expected = (it.train(job, model, images, ROWS)[0] for it in (other, engine))
    assert gap(found, expected, model) < 0.3


def test_a_jetson_without_cuda_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Compute(ComputeSettings(), tmp_path, root=tmp_path).device == "cpu"
    assert not caplog.text
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nv_tegra_release").touch()
    assert Compute(ComputeSettings(), tmp_path, root=tmp_path).device == "cpu"
    assert "This Jetson is training on its CPU" in caplog.text
    with pytest.raises(InputError, match=r"compute\.device = 'cuda'"):
        Compute(ComputeSettings(device="cuda"), tmp_path, root=tmp_path)


@pytest.mark.parametrize(("bfloat16_s", "chosen"), [(0.4, "bfloat16"), (9.0, "float32")])
def test_precision_is_measured_once(tmp_path, monkeypatch, bfloat16_s, chosen):
    def time_step_s(mode):
        return (bfloat16_s if mode.precision == "bfloat16" else 1.0) * (0.8 if mode.channels_last else 1)

    for measure in (time_step_s, None):
        monkeypatch.setattr(compute, "time_step_s", measure)
        assert Compute(ComputeSettings(device="cpu"), tmp_path).mode(10**9) == Mode("cpu", chosen, True)
