"""A tiny task with a pretrained backbone. The released archives hold its samples' keys, so it must never change."""

import numpy as np
import torch
from torch import nn

from sunfed.learning.own import OwnTask

CLASSES, INPUTS, FEATURES = 3, 6, 8


def dataset(split, folder):
    """Each class is two opposite clusters, so a trained head beats the closed form."""
    centres = np.random.RandomState(0).normal(0, 1.5, (CLASSES, INPUTS))
    random = np.random.RandomState(1 if split == "train" else 2)
    labels = np.arange(900 if split == "train" else 300) % CLASSES
    inputs = random.choice([-1, 1], (len(labels), 1)) * centres[labels] + random.normal(0, 0.6, (len(labels), INPUTS))
    return inputs.astype(np.float32), labels


def model():
    return nn.Sequential(nn.Linear(INPUTS, FEATURES), nn.ReLU())


def pretrained(module):
    weight = np.random.RandomState(3).normal(0, 0.4, (FEATURES, INPUTS))
    module.load_state_dict({"0.weight": torch.tensor(weight), "0.bias": torch.zeros(FEATURES)})


task = OwnTask(model, dataset, pretrained=pretrained)
