"""Forward passes in torch: the teacher's, the backbone's, and evaluation."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from sunfed.learning.torch_backend.batches import BatchLoader
from sunfed.learning.torch_backend.compute import Mode
from sunfed.learning.torch_backend.models import Network

BATCH_VALUES = 1 << 20  # of input: enough to hide overhead, while activations still fit the processor's cache


class Predictor:
    """A frozen copy of a network, with BatchNorm folded away."""

    def __init__(self, network: Network, mode: Mode) -> None:
        self.mode = mode
        self.network = fold_batch_norm(network).requires_grad_(False)
        mode.place(self.network)
        for layer in self.network.modules():
            if isinstance(layer, nn.Conv2d):  # once, where autocast would cast for every batch
                layer.to(getattr(torch, mode.precision))

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), self.mode.autocast():
            return self.network(inputs).float()

    def features(self, inputs: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(inputs).to(self.mode.device)
        if batch.ndim == 4:
            batch = batch.contiguous(memory_format=self.mode.layout)
        with torch.no_grad(), self.mode.autocast():
            return self.network.backbone(batch).float().cpu().numpy()


@torch.no_grad()
def fold_batch_norm(network: Network) -> Network:
    """Return a copy in eval mode, in which each convolution does the work of the BatchNorm that follows it."""
    folded = copy.deepcopy(network).eval()
    norms = {layer: name for name, layer in folded.named_modules() if type(layer) is nn.BatchNorm2d}
    if not norms:
        return folded
    calls: list[tuple[nn.Module, torch.Tensor, torch.Tensor]] = []
    watched = [layer for layer in folded.modules() if type(layer) is nn.Conv2d or layer in norms]
    hooks = [layer.register_forward_hook(lambda it, x, y: calls.append((it, x[0], y))) for layer in watched]
    expected = folded.backbone(folded.example())
    for hook in hooks:
        hook.remove()
    makers = {id(output): layer for layer, _, output in calls if isinstance(layer, nn.Conv2d)}
    for norm, source, _ in calls:
        if isinstance(norm, nn.BatchNorm2d) and (conv := makers.get(id(source))):
            mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, mean, variance, norm.eps, norm.weight, norm.bias
            )
            parent, _, child = norms[norm].rpartition(".")
            setattr(folded.get_submodule(parent), child, nn.Identity())
    # Hooks cannot see a convolution's output also feeding a shortcut, where folding would change the result.
    error = (folded.backbone(folded.example()) - expected).norm()
    return folded if error <= 1e-3 * expected.norm() else copy.deepcopy(network).eval()


def predict(network: Network, loader: BatchLoader) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that could be read, and the head's best row for each."""
    predictor = Predictor(network, loader.mode)
    rows = np.arange(len(loader.data.labels))
    best = np.full(len(rows), -1)
    for read, inputs in loader.batches(rows, max(BATCH_VALUES // network.example().numel(), 1)):
        best[read] = predictor(inputs).argmax(dim=1).cpu().numpy()
    return rows[best >= 0], best[best >= 0]
