import itertools

import numpy as np
import pytest

from support.feature_nodes import FeatureNode


@pytest.fixture
def draw():
    def draw(*counts, width=8, seed=0):
        labels = np.repeat(np.arange(len(counts)), counts)
        centres = np.random.default_rng(99).normal(0, 2, (8, width))
        return centres[labels] + np.random.default_rng(seed).normal(size=(len(labels), width)), labels

    return draw


@pytest.fixture
def node_of(tmp_path):
    numbers = itertools.count()

    def node_of(values, labels, **settings):
        (folder := tmp_path / str(next(numbers))).mkdir()
        return FeatureNode(folder, values, labels, **settings)

    return node_of
