"""Structured pruning: channels are removed, so that a step really costs less."""

import copy

import numpy as np
import torch
import torch_pruning

from sunfed.learning.numpy_backend.mlp import CHANNEL_MULTIPLE
from sunfed.learning.torch_backend.models import Network
from sunfed.tensors.deltas import Kept


def prune(network: Network, ratio: float) -> tuple[Network, dict[str, Kept]]:
    """Return a copy without the channels of least magnitude, and the indices left in each tensor that shrank.

    A channel that touches a weight without `requires_grad` stays, so frozen stages and a fixed head keep their shapes.
    """
    student = copy.deepcopy(network).eval()
    fixed = [name for name, weight in student.named_parameters() if not weight.requires_grad]
    fixed_layers = {student.get_submodule(name.rpartition(".")[0]) for name in fixed}
    student.requires_grad_()  # torch-pruning follows the graph of gradients
    feature_nodes: set[object] = set()

    def run(_: Network, inputs: torch.Tensor) -> list[torch.Tensor]:
        if student.head not in fixed_layers:
            return [student(inputs)]
        parts = getattr(student.backbone, "parts", lambda batch: [student.backbone(batch)])(inputs)
        feature_nodes.update(part.grad_fn for part in parts)
        return parts

    _refuse_reshapes(torch_pruning.DependencyGraph().build_dependency(student, student.example(), run, verbose=False))
    scores: dict[torch.nn.Module, torch.Tensor] = {}
    pruner = torch_pruning.pruner.MetaPruner(
        student,
        student.example(),
        importance=lambda group: scores.get(group[0].dep.target.module),
        pruning_ratio=ratio,
        round_to=CHANNEL_MULTIPLE,
        ignored_layers=[student.head],
        forward_fn=run,
    )
    magnitude = torch_pruning.importance.MagnitudeImportance(p=2)
    for group in pruner.DG.get_all_groups(pruner.ignored_layers, pruner.root_module_types):
        nodes = [item.dep.target for item in group]
        if not any(node.module in fixed_layers or node.grad_fn in feature_nodes for node in nodes):
            scores[group[0].dep.target.module] = magnitude(group)

    # torch-pruning does not say which values it keeps. So each value is replaced by its own position, and the
    # positions that come through tell, for any kind of layer.
    for tensor in student.state_dict(keep_vars=True).values():
        tensor.data = torch.arange(tensor.numel(), dtype=torch.float64).view(tensor.shape)
    pruner.step()

    whole = network.state_dict()
    kept = {}
    for name, tensor in student.state_dict(keep_vars=True).items():
        positions = tensor.data.long()
        tensor.data = whole[name].take(positions.to(whole[name].device))
        if tensor.shape != whole[name].shape:
            kept[name] = _axes(positions.numpy(), tuple(whole[name].shape))
    for name in fixed:
        student.get_parameter(name).requires_grad_(False)
    return student, kept


def _refuse_reshapes(graph: torch_pruning.DependencyGraph) -> None:
    """Around a loop of the graph, torch-pruning multiplies such indices until memory runs out."""
    links = (link for node in graph.module2node.values() for link in node.dependencies)
    mappings = [mapping for link in links for mapping in link.index_mapping if mapping is not None]
    if any("Flatten" in type(mapping).__name__ for mapping in mappings):
        raise NotImplementedError("it folds positions into channels")
    if any(weight.ndim > 1 for weight, _ in graph.unwrapped_parameters):
        raise NotImplementedError("it has weights outside its layers, such as tokens")


def _axes(positions: np.ndarray, shape: tuple[int, ...]) -> Kept:
    return {
        axis: np.unravel_index(np.moveaxis(positions, axis, -1)[(0,) * (len(shape) - 1)], shape)[axis]
        for axis, length in enumerate(shape)
        if positions.shape[axis] < length
    }
