"""Forward passes in torch: the teacher's, the backbone's, and evaluation."""

import numpy as np
import torch
from torch import nn

from sunfed.learning.torch_backend.batches import BatchLoader
from sunfed.learning.torch_backend.batchnorm import folded_copy
from sunfed.learning.torch_backend.compute import Mode
from sunfed.learning.torch_backend.models import Network

BATCH_VALUES = 1 << 20  # of input: enough to hide overhead, while activations still fit the processor's cache


class Predictor:
    """A frozen copy of a network, with BatchNorm folded away."""

    def __init__(self, network: Network, mode: Mode) -> None:
        self.mode = mode
        self.network = folded_copy(network).requires_grad_(False)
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


def predict(network: Network, loader: BatchLoader) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that could be read, and the head's best row for each."""
    predictor = Predictor(network, loader.mode)
    rows = np.arange(len(loader.data.labels))
    best = np.full(len(rows), -1)
    for read, inputs in loader.batches(rows, max(BATCH_VALUES // network.example().numel(), 1)):
        best[read] = predictor(inputs).argmax(dim=1).cpu().numpy()
    return rows[best >= 0], best[best >= 0]
