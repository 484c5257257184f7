"""Which of a pretrained backbone's weights train. The early layers are the smallest, so the cheapest to send."""

from typing import Any

import torch

from sunfed.learning.torch_backend.models import Network, once_per_network


def freeze(network: Network, share: float) -> None:
    """Leave `requires_grad` only on about the first `share` of the weights that the features depend on."""
    weights = _used_weights(network)
    network.eval().requires_grad_(False)
    room, has_matrix = share * sum(weight.numel() for weight in weights), False
    for weight in weights:
        if has_matrix and weight.ndim > 1 and weight.numel() > 2 * room:
            break
        weight.requires_grad_()
        room, has_matrix = room - weight.numel(), has_matrix or weight.ndim in (2, 4)


@once_per_network
def _used_weights(network: Network) -> list[torch.nn.Parameter]:
    used = _sources([network.requires_grad_().eval().backbone(network.example())])
    return [weight for weight in network.backbone.parameters() if id(weight) in used]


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
