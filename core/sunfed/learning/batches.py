"""From a dataset's rows to the tensors that a model takes."""

from collections.abc import Iterator

import numpy as np
import torch

from sunfed.errors import PeerError
from sunfed.jobs import Card
from sunfed.learning.compute import Mode
from sunfed.learning.data import Dataset, Inputs
from sunfed.learning.preprocessing import preprocess


class Feed:
    def __init__(self, data: Dataset, card: Card, mode: Mode) -> None:
        self.data, self.card, self.mode = data, card, mode
        if card.image_px is not None and not len(card.mean) == len(card.std) == 3:
            raise PeerError(f"an image model needs three means and deviations, not {card.mean} and {card.std}")

    def batches(self, rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield the rows of each batch that could be read, and their inputs."""
        starts = batch_starts(len(rows), size)
        for start in starts:
            end = None if start == starts[-1] else start + size
            read, inputs = self.data.read(rows[start:end], self.card.image_px)
            if len(read):
                image_px = self.card.image_px
                yield read, self._images(inputs, image_px) if image_px else self._tensor(np.asarray(inputs))

    def _images(self, images: Inputs, image_px: int) -> torch.Tensor:
        alike = len({image.shape for image in images}) == 1
        groups = [np.stack(list(images))] if alike else [np.array(image[None]) for image in images]
        parts = [preprocess(group, image_px, self.card.mean, self.card.std, self._tensor) for group in groups]
        batch = parts[0] if alike else torch.cat(parts)
        return batch.permute(0, 3, 1, 2).contiguous(memory_format=self.mode.layout)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.mode.device)


def batch_starts(samples: int, size: int) -> range:
    """A lone last sample joins the batch before it, since BatchNorm needs two."""
    return range(0, max(samples - 1, 1), size)
