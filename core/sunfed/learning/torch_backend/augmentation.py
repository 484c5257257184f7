"""Augmentation that suits any picture. Nothing is mirrored or turned, since a mirrored sign is another sign."""

import numpy as np
import torch
from torch.nn import functional

SHIFT_SHARE = 1 / 16  # of the side


def shifted(images: torch.Tensor, seed: int) -> torch.Tensor:
    """Move each picture by a few pixels. Its edges are repeated into the gap."""
    side = images.shape[-1]
    reach = round(SHIFT_SHARE * side)
    padded, moved = functional.pad(images, (reach,) * 4, mode="replicate"), torch.empty_like(images)
    for at, (top, left) in enumerate(np.random.default_rng(seed).integers(2 * reach + 1, size=(len(images), 2))):
        moved[at] = padded[at, :, top : top + side, left : left + side]
    return moved
