"""Batches as torch tensors, on the device that computes."""

import numpy as np
import torch

from sunfed.data.dataset import Dataset, Inputs
from sunfed.data.preprocessing import preprocess
from sunfed.learning.batches import Loader, require_shape
from sunfed.learning.torch_backend.compute import Mode
from sunfed.protocol.model_card import ModelCard


class BatchLoader(Loader[torch.Tensor]):
    def __init__(self, data: Dataset, card: ModelCard, mode: Mode, sample_shape: tuple[int, ...] | None = None) -> None:
        super().__init__(data, card, self._batch)
        self.mode, self.sample_shape = mode, sample_shape

    def _batch(self, samples: Inputs) -> torch.Tensor:
        if not len(samples):
            return torch.zeros(0)
        if self.card.image_px:
            return self._images(samples, self.card.image_px)
        if self.sample_shape is not None:
            require_shape(samples[0].shape, self.sample_shape)
        return self._tensor(np.asarray(samples))

    def _images(self, images: Inputs, image_px: int) -> torch.Tensor:
        alike = len({image.shape for image in images}) == 1
        groups = [np.stack(list(images))] if alike else [np.array(image[None]) for image in images]
        parts = [preprocess(group, image_px, self.card.mean, self.card.std, self._tensor) for group in groups]
        batch = parts[0] if alike else torch.cat(parts)
        return batch.permute(0, 3, 1, 2).contiguous(memory_format=self.mode.layout)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.mode.device)
