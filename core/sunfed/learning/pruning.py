"""Structured pruning: channels are removed, so that a step really costs less."""

import copy

import numpy as np
import torch
import torch_pruning

from sunfed.deltas import Kept
from sunfed.learning.models import Network

CHANNEL_MULTIPLE = 8  # vector units and tensor cores work on whole blocks of channels


def prune(network: Network, ratio: float) -> tuple[Network, dict[str, Kept]]:
    """Return a copy without the channels of least magnitude, and the indices left in each tensor that shrank."""
    student = copy.deepcopy(network).eval()
    scores: dict[torch.nn.Module, torch.Tensor] = {}
    pruner = torch_pruning.pruner.MetaPruner(
        student,
        student.example(),
        importance=lambda group: scores.get(group[0].dep.target.module),
        pruning_ratio=ratio,
        round_to=CHANNEL_MULTIPLE,
        ignored_layers=[student.head],
    )
    magnitude = torch_pruning.importance.MagnitudeImportance(p=2)
    for group in pruner.DG.get_all_groups(pruner.ignored_layers, pruner.root_module_types):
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
    return student, kept


def _axes(positions: np.ndarray, shape: tuple[int, ...]) -> Kept:
    return {
        axis: np.unravel_index(np.moveaxis(positions, axis, -1)[(0,) * (len(shape) - 1)], shape)[axis]
        for axis, length in enumerate(shape)
        if positions.shape[axis] < length
    }
