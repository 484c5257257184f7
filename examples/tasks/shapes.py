"""Images: a torch Dataset and a small convolutional network. The pictures are drawn here, so nothing is downloaded.

cd examples/tasks && sunfed emulate shapes.toml
"""

import torch
from torch import nn

from sunfed.learning.own import OwnTask

SIDE_PX = 16


class Shapes(torch.utils.data.Dataset):
    classes = ("disc", "ring", "cross", "bar")

    def __init__(self, seeds: range) -> None:
        self.seeds = seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        random = torch.Generator().manual_seed(self.seeds[index])  # an index always gives the same picture
        x, y = (torch.arange(SIDE_PX) - torch.randint(5, SIDE_PX - 5, (2, 1), generator=random)).abs()
        x, y = x[None, :], y[:, None]
        radius = (x**2 + y**2).sqrt()
        drawings = (radius < 4, (radius - 4).abs() < 1, (x * y == 0) & (radius < 5), (x < 6) & (y < 2))
        label = index % len(self.classes)
        return 2.0 * drawings[label] + 0.3 * torch.randn(1, SIDE_PX, SIDE_PX, generator=random), label


def dataset(split: str, folder: object) -> Shapes:
    return Shapes(range(600) if split == "train" else range(600, 800))


def model() -> nn.Module:
    first = [nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.GroupNorm(1, 16), nn.ReLU()]
    second = [nn.Conv2d(16, 32, 3), nn.GroupNorm(1, 32), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.MaxPool2d(6), nn.Flatten())


task = OwnTask(model, dataset)
