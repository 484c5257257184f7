import os

import numpy as np
import pytest
from PIL import Image

from sunfed.data.images import ImageFolder, ImageReader
from sunfed.data.sample_index import SampleIndex


class Camera:
    """Writes made-up scenes into a folder, and remembers which event each file shows."""

    def __init__(self, folder):
        self.folder, self.random, self.events = folder / "train", np.random.default_rng(0), {}

    def scene(self, px=48):
        cells = self.random.integers(30, 220, (px // 8, px // 8, 1)) + self.random.integers(-25, 25, 3)
        return np.asarray(Image.fromarray(cells.astype(np.uint8)).resize((px, px), Image.Resampling.BICUBIC))

    def frame(self, scene, shift_px=1):
        top, left = 8 + self.random.integers(-shift_px, shift_px + 1, 2)
        lit = scene[top : top + 32, left : left + 32] * self.random.uniform(0.85, 1.15)
        return (lit + self.random.normal(0, 5, lit.shape)).clip(0, 255).astype(np.uint8)

    def save(self, label, pixels, event, time_s=None, name=None):
        """By default files are numbered in turn, and have the times of a quick copy."""
        number = len(self.events)
        path = self.folder / label / f"{name or f'{number:05}'}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        os.utime(path, (0, number / 1000 if time_s is None else time_s))
        self.events[str(path)] = event

    def data(self):
        return ImageFolder(self.folder, ImageReader())

    def scan(self, index=None):
        """Return the index, the samples, and the event that each sample shows."""
        data = self.data()
        rows = np.arange(len(data.labels))
        index = SampleIndex.unpack((index or SampleIndex()).extended(data, rows, (0.1, 0.1)).pack())
        samples = index.samples(data, rows)
        return index, samples, np.array([self.events[data.paths[row]] for row in samples.rows])


@pytest.fixture
def camera(tmp_path):
    return Camera(tmp_path)
