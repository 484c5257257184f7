"""Frozen depth: the first stages of a pretrained backbone do not train, so they need no backward pass."""

import math
from typing import Any

import torch
from torch import nn

from sunfed.errors import PeerError
from sunfed.learning.torch_backend.models import Network


def stage_ends(network: Network) -> list[nn.Module]:
    """Return the layer that ends each stage: as timm lists them, or else the backbone's own parts that have weights."""
    body = getattr(network.backbone, "body", network.backbone)
    if hasattr(body, "feature_info"):
        from sunfed.learning.torch_backend.backbones import stage_names

        return [body.get_submodule(name) for name in stage_names(body)]
    return [part for part in body.children() if any(True for _ in part.parameters())]


def depths(network: Network) -> list[int]:
    """Return the depths worth offering: none, half, three quarters, and all but the last stage."""
    stages = max(len(stage_ends(network)), 1)
    return sorted({min(math.ceil(stages * share), stages - 1) for share in (0, 0.5, 0.75, 1)})


def freeze(network: Network, depth: int) -> None:
    """Leave `requires_grad` only on the weights that the features depend on after the first `depth` stages."""
    ends = stage_ends(network)
    if depth and depth >= len(ends):
        raise PeerError(f"{depth} stages cannot be frozen in a model that has {len(ends)}")
    outputs: list[Any] = []
    hooks = [end.register_forward_hook(lambda _, __, output: outputs.append(output)) for end in ends[:depth]]
    features = network.requires_grad_().eval().backbone(network.example())
    for hook in hooks:
        hook.remove()
    # The graph also finds the weights that belong to no stage, such as position embeddings.
    training = _sources([features]) - _sources(outputs)
    for weight in network.parameters():
        weight.requires_grad_(id(weight) in training)


def graph_nodes(outputs: list[Any]) -> set[Any]:
    """Return the autograd nodes that lead to `outputs`, each a tensor or a tuple that holds some."""
    tensors = [part for output in outputs for part in (output if isinstance(output, tuple | list) else [output])]
    waiting = [tensor.grad_fn for tensor in tensors if isinstance(tensor, torch.Tensor)]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _sources(outputs: list[Any]) -> set[int]:
    return {id(node.variable) for node in graph_nodes(outputs) if hasattr(node, "variable")}
