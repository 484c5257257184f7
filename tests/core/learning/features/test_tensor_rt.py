import functools
import sys
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from sunfed.config.task import ComputeSettings
from sunfed.learning.features import runtimes
from sunfed.learning.torch_backend.compute import Mode
from sunfed.runtime.arrays import disagreement
from sunfed.runtime.sessions import Session

# The class of what each of TensorRT's factory methods returns.
RETURNS = {
    "create_optimization_profile": "IOptimizationProfile",
    "create_builder_config": "IBuilderConfig",
    "create_timing_cache": "ITimingCache",
    "deserialize_cuda_engine": "ICudaEngine",
    "create_execution_context": "IExecutionContext",
}


class Recorder:
    """Stands in for the package and for all that it returns, and notes each name that is used as `Class.name`."""

    __version__ = "10.3.0"

    def __init__(self, used, failing, path=()):
        self._used, self._failing, self._path = used, failing, path

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        self._used.add(".".join(path := (*self._path, name)))
        return Recorder(self._used, self._failing, path)

    def __call__(self, *_):
        name = self._path[-1]
        return False if name in self._failing else Recorder(self._used, self._failing, (RETURNS.get(name, name),))

    def __bytes__(self):
        return b"serialized"

    def __index__(self):
        return 1

    def __iter__(self):
        return iter(())


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    """Builds and runs an engine on the recorder, in which one call may fail. `used` gathers the names."""
    torch, used = MagicMock(), set()
    torch.from_numpy().cuda().new_empty().cpu().numpy.return_value = np.zeros((1, 2))

    def run(*failing):
        spec = find_spec("sunfed.learning.features.tensor_rt")
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "tensorrt", Recorder(used, failing))
            patch.setitem(sys.modules, "torch", torch)
            spec.loader.exec_module(module := module_from_spec(spec))
        module.Runner(module.build(b"model", (3,), tmp_path / "timings"))(np.zeros((1, 3)))

    return SimpleNamespace(run=run, used=used)


def test_every_name_that_we_use_is_in_the_real_package(recorded):
    trt = pytest.importorskip("tensorrt")
    recorded.run()
    with pytest.raises(RuntimeError):
        recorded.run("parse")
    assert {"BuilderFlag.FP16", "OnnxParser.get_error", "IExecutionContext.execute_async_v3"} <= recorded.used
    for name in recorded.used:
        assert functools.reduce(getattr, name.split("."), trt) is not None


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("parse", "cannot read the model"),
        ("build_serialized_network", "could not build"),
        ("deserialize_cuda_engine", "could not load"),
        ("create_execution_context", "could not find memory"),
        ("set_input_shape", "could not take the shape"),
        ("execute_async_v3", "could not run"),
    ],
)
def test_a_failure_that_tensorrt_returns_is_raised(recorded, call, words):
    recorded.run()
    with pytest.raises(RuntimeError, match=words):
        recorded.run(call)


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_on_a_gpu_it_agrees_with_onnx_runtime_and_opens_again_from_disk(request, tmp_path, kind):
    pytest.importorskip("tensorrt")
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    from sunfed.learning.torch_backend.engine import Engine

    it, settings = request.getfixturevalue("pictures")(kind), ComputeSettings(device="cuda")
    (folder := tmp_path / "generation").mkdir()
    available = runtimes.Runtimes(it.card, it.job[2], lambda: Engine(settings, tmp_path), settings, folder)
    samples = available.input_spec.probes(19, seed=5)  # one full batch and a part of one
    found = available.open("tensorrt")(samples)
    assert disagreement(found, available.open("onnx-float")(samples)) < 0.05
    reopened = runtimes.Runtimes(it.card, None, None, settings, folder).open("tensorrt")
    assert np.array_equal(reopened(samples), found)


@pytest.mark.parametrize(("fault", "runtime"), [(None, "tensorrt"), ("wrong", "onnx-float"), ("build", "onnx-float")])
def test_it_is_used_only_after_its_outputs_are_checked(pictures, engine, tmp_path, monkeypatch, caplog, fault, runtime):
    def build(model, *_):
        if fault == "build":
            raise RuntimeError("TensorRT could not build an engine")
        return model

    def runner(plan):
        return lambda inputs: Session(plan)(inputs)[:, :: -1 if fault == "wrong" else 1]

    monkeypatch.setitem(sys.modules, "sunfed.learning.features.tensor_rt", SimpleNamespace(build=build, Runner=runner))
    monkeypatch.setattr(runtimes, "find_spec", lambda name: name == "tensorrt")
    monkeypatch.setattr(runtimes, "SMALL_MACS", 0)
    card, _, backbone = pictures().job
    on_gpu = SimpleNamespace(load=lambda *job: (engine.load(*job)[0], SimpleNamespace(mode=Mode("cuda"))))
    available = runtimes.Runtimes(card, backbone, lambda: on_gpu, ComputeSettings(), tmp_path)
    assert available.choose(None, {"onnx-float": 1.0, "torch": 1.0, "tensorrt": 0.1}) == runtime
    assert ("Not using tensorrt" in caplog.text) == bool(fault)
