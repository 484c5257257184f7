"""Sensor time series: arrays, a one-dimensional network and a loss of your own. The recordings are synthetic.

cd examples/tasks && sunfed emulate vibration.toml
"""

from functools import partial

import numpy as np
from torch import nn

from sunfed.learning.own import OwnTask

AXES, STEPS = 3, 128


def dataset(split: str, folder: object) -> tuple[np.ndarray, np.ndarray]:
    """Return windows of a pump's accelerometer, and the pump's state in each. Real ones would come from `folder`."""
    count, random = (1000, np.random.default_rng(0)) if split == "train" else (400, np.random.default_rng(1))
    turns = random.uniform(3, 5, (count, 1, 1)) * np.arange(STEPS) / STEPS + random.random((count, AXES, 1))
    shaft = np.sin(2 * np.pi * turns)
    faults = {
        "healthy": 0 * shaft,
        "unbalanced": 1.5 * shaft,
        "misaligned": np.sin(8 * np.pi * turns),
        "worn-bearing": 4.0 * (random.random(turns.shape) < 0.04),
    }
    states = random.integers(len(faults), size=count)
    windows = shaft + np.choose(states[:, None, None], list(faults.values())) + random.normal(0, 0.4, turns.shape)
    return windows, np.array(list(faults))[states]


def model() -> nn.Module:
    layers = [nn.Conv1d(AXES, 16, 7, stride=2), nn.ReLU(), nn.Conv1d(16, 32, 5, stride=2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.LayerNorm(32))


loss = partial(nn.functional.cross_entropy, label_smoothing=0.05)
task = OwnTask(model, dataset, loss, input_shape=(AXES, STEPS))
