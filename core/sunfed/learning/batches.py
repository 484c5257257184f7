"""From a dataset's rows to the tensors that a model takes."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from sunfed.errors import PeerError
from sunfed.jobs import Card
from sunfed.learning.compute import Mode
from sunfed.learning.data import Dataset, Inputs


class Feed:
    def __init__(self, data: Dataset, card: Card, mode: Mode) -> None:
        self.data, self.image_px, self.mode = data, card.image_px, mode
        if card.image_px is not None:
            if not len(card.mean) == len(card.std) == 3:
                raise PeerError(f"an image model needs three means and deviations, not {card.mean} and {card.std}")
            self.mean, self.std = 255 * torch.tensor([card.mean, card.std], device=mode.device).view(2, 3, 1, 1)

    def batches(self, rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield the rows of each batch that could be read, and their inputs."""
        starts = batch_starts(len(rows), size)
        for start in starts:
            end = None if start == starts[-1] else start + size
            read, inputs = self.data.read(rows[start:end], self.image_px)
            if len(read):
                yield read, self._images(inputs) if self.image_px else torch.from_numpy(inputs).to(self.mode.device)

    def _images(self, images: Inputs) -> torch.Tensor:
        alike = len({image.shape for image in images}) == 1
        batch = self._scaled(images) if alike else torch.cat([self._scaled([image]) for image in images])
        return batch.contiguous(memory_format=self.mode.layout)

    def _scaled(self, images: Inputs) -> torch.Tensor:
        # Normalising comes first, while small images still have few pixels.
        pixels = torch.from_numpy(np.stack(list(images))).to(self.mode.device).permute(0, 3, 1, 2)
        batch = (pixels - self.mean) / self.std
        size = (self.image_px, self.image_px)
        if batch.shape[2:] == size:
            return batch
        return functional.interpolate(batch, size, mode="bilinear", antialias=batch.shape[2:] > size)


def batch_starts(samples: int, size: int) -> range:
    """A lone last sample joins the batch before it, since BatchNorm needs two."""
    return range(0, max(samples - 1, 1), size)
