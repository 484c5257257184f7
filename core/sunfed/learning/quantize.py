"""ONNX export and INT8. Q/DQ nodes are signed and symmetric, the form that TensorRT accepts as well."""

import io
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from sunfed.learning.models import Network

INPUT, OUTPUT = "inputs", "logits"


def export(network: Network) -> onnx.ModelProto:
    """Return the float model for any batch size, with BatchNorm folded into the convolutions."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        # The tracing exporter warns that it is the older one. The newer one takes seconds for each model.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(),
            (network.example(),),
            file,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes={INPUT: {0: "batch"}, OUTPUT: {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self.feeds = ({INPUT: batch} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantize(model: onnx.ModelProto, batches: Iterable[np.ndarray]) -> bytes:
    """Return the model in INT8, with the ranges of its activations taken from `batches`."""
    add_pre_process_metadata(model)  # the export has already folded what ONNX Runtime would ask to have folded
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "int8.onnx"
        quantization.quantize_static(
            model,
            path,
            _Calibration(batches),
            quant_format=quantization.QuantFormat.QDQ,
            activation_type=quantization.QuantType.QInt8,
            weight_type=quantization.QuantType.QInt8,
            per_channel=True,
            extra_options={"ActivationSymmetric": True, "WeightSymmetric": True, "QuantizeBias": False},
        )
        return path.read_bytes()


class OnnxPredictor:
    def __init__(self, model: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would otherwise spin through the student's step.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        (logits,) = self.session.run(None, {INPUT: as_array(inputs)})
        return torch.from_numpy(logits).to(inputs.device)


def as_array(inputs: torch.Tensor) -> np.ndarray:
    return inputs.cpu().contiguous().numpy()
