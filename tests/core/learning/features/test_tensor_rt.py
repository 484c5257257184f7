import ast
import functools
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sunfed.config.task import ComputeSettings
from sunfed.learning.features import runtimes
from sunfed.learning.torch_backend.compute import Mode
from sunfed.runtime.arrays import disagreement
from sunfed.runtime.sessions import Session

CLASS_OF = {
    "builder": "Builder",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "config": "IBuilderConfig",
    "cache": "ITimingCache",
    "self._runtime": "Runtime",
    "self._engine": "ICudaEngine",
    "self._context": "IExecutionContext",
}


def test_every_name_that_we_use_is_in_the_real_package():
    trt = pytest.importorskip("tensorrt")
    tree = ast.parse(Path(find_spec("sunfed.learning.features.tensor_rt").origin).read_text())
    owners = {"trt": trt} | {name: getattr(trt, kind) for name, kind in CLASS_OF.items()}
    used = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for owner, real in owners.items():
        names = [name.removeprefix(f"{owner}.") for name in used if name.startswith(f"{owner}.")]
        assert names, owner
        for name in names:
            assert functools.reduce(getattr, name.split("."), real) is not None


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_on_a_gpu_it_agrees_with_onnx_runtime_and_opens_again_from_disk(request, tmp_path, kind):
    pytest.importorskip("tensorrt")
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    from sunfed.learning.torch_backend.engine import Engine

    it, settings = request.getfixturevalue("pictures")(kind), ComputeSettings(device="cuda")
    (folder := tmp_path / "generation").mkdir()
    ways = runtimes.Runtimes(it.card, it.job[2], lambda: Engine(settings, tmp_path), settings, folder)
    samples = ways.input_spec.probes(19, seed=5)  # one full batch and a part of one
    found = ways.open("tensorrt")(samples)
    assert disagreement(found, ways.open("onnx-float")(samples)) < 0.05
    reopened = runtimes.Runtimes(it.card, None, None, settings, folder).open("tensorrt")
    assert np.array_equal(reopened(samples), found)


@pytest.mark.parametrize(("fault", "way"), [(None, "tensorrt"), ("wrong", "onnx-float"), ("build", "onnx-float")])
def test_it_is_used_only_after_its_outputs_are_checked(pictures, engine, tmp_path, monkeypatch, caplog, fault, way):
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
    ways = runtimes.Runtimes(card, backbone, None, ComputeSettings(), tmp_path)
    ways._network = runtimes.load_backbone(engine, card, backbone())[0], Mode("cuda")
    assert ways.choose(None, {"onnx-float": 1.0, "torch": 1.0, "tensorrt": 0.1}) == way
    assert ("Not using tensorrt" in caplog.text) == bool(fault)
