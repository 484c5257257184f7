"""Graphs written straight from tensors: the perceptron backbone, and every model's head."""

from typing import Any

import numpy as np

from sunfed.runtime import perceptron
from sunfed.runtime.graph import Graph, floats
from sunfed.runtime.sessions import BATCH_AXIS, INPUT, OUTPUT
from sunfed.tensors import head
from sunfed.tensors.codec import Tensors


class _Value:
    """Stands in for an array and records what is done to it, so that the NumPy code itself writes the graph."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name

    def _then(self, op_type: str, *others: Any) -> "_Value":
        name = f"{op_type}.{len(self.graph.nodes)}"
        inputs = [
            it.name if isinstance(it, _Value) else self.graph.constant(f"{name}.with", np.asarray(it, np.float32))
            for it in others
        ]
        return _Value(self.graph, self.graph.add(op_type, [self.name, *inputs], name))

    def __add__(self, other: Any) -> "_Value":
        return self._then("Add", other)

    def __sub__(self, other: Any) -> "_Value":
        return self._then("Sub", other)

    def __mul__(self, other: Any) -> "_Value":
        return self._then("Mul", other)

    def __matmul__(self, other: Any) -> "_Value":
        return self._then("MatMul", other)

    def clip(self, min: float) -> "_Value":
        return self._then("Max", min)


def perceptron_backbone(layers: perceptron.Layers) -> bytes:
    graph = Graph()
    value = perceptron.activations(layers, _Value(graph, INPUT))[-1]
    graph.inputs = [floats(INPUT, (BATCH_AXIS, layers[0][0].shape[1]))]
    graph.outputs = [floats(value.name, (BATCH_AXIS, len(layers[-1][1])))]
    return graph.model()


def with_head(backbone: bytes, model: Tensors, **metadata: str) -> bytes:
    graph = Graph(backbone)
    logits = head.logits(model, _Value(graph, graph.outputs[0].name))
    graph.outputs = [floats(graph.add("Identity", [logits.name], OUTPUT), (BATCH_AXIS, len(model[head.BIAS])))]
    return graph.model(**metadata)
