"""From a dataset's rows to the tensors that a model takes."""

from collections.abc import Iterator

import numpy as np
import torch

from sunfed.data.dataset import Dataset, Inputs
from sunfed.data.preprocessing import preprocess
from sunfed.errors import InputError, PeerError
from sunfed.learning.schedule import in_batches
from sunfed.learning.torch_backend.compute import Mode
from sunfed.protocol.jobs import ModelCard


class BatchLoader:
    def __init__(self, data: Dataset, card: ModelCard, mode: Mode, sample_shape: tuple[int, ...] | None = None) -> None:
        self.data, self.card, self.mode, self.sample_shape = data, card, mode, sample_shape
        if card.image_px is not None and not len(card.mean) == len(card.std) == 3:
            raise PeerError(f"an image model needs three means and deviations, not {card.mean} and {card.std}")

    def batches(self, rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield each batch of which something could be read."""
        return (batch for batch in map(self.read, in_batches(rows, size)) if len(batch[0]))

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
        """Return the rows that could be read, and their inputs."""
        read, inputs = self.data.read(rows, self.card.image_px)
        if not len(read):
            return read, torch.zeros(0)
        if self.card.image_px:
            return read, self._images(inputs, self.card.image_px)
        if self.sample_shape not in (None, inputs[0].shape):
            raise InputError(
                f"task.data: samples here have the shape {inputs[0].shape}, and the fleet's model takes "
                f"{self.sample_shape}. Give every machine the same version of the task"
            )
        return read, self._tensor(np.asarray(inputs))

    def _images(self, images: Inputs, image_px: int) -> torch.Tensor:
        alike = len({image.shape for image in images}) == 1
        groups = [np.stack(list(images))] if alike else [np.array(image[None]) for image in images]
        parts = [preprocess(group, image_px, self.card.mean, self.card.std, self._tensor) for group in groups]
        batch = parts[0] if alike else torch.cat(parts)
        return batch.permute(0, 3, 1, 2).contiguous(memory_format=self.mode.layout)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.mode.device)
