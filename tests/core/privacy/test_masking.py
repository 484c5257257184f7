"""A node loses its state and gains one sample. Its new uploads are set against its old ones."""

import numpy as np
import pytest

from sunfed.config.methods import Recipe
from sunfed.tensors import head
from sunfed_coordinator.aggregation.head_step import trainable
from support.feature_nodes import solved

WIDTH = 128


def cosine(one, other):
    return np.sum(one * other) / np.linalg.norm(one) / np.linalg.norm(other)


def test_two_uploads_of_statistics_hide_the_one_sample_among_as_many_as_the_hold_back(draw, node_of):
    values, labels = draw(129, 128, width=WIDTH)
    before, after = (node_of(values[first:], labels[first:]).upload() for first in (1, 0))
    own = values[0] - values[labels == 0].mean(axis=0)
    gap = 129 * (after.means[0] - before.means[0])
    assert np.sum((gap - own) ** 2) / WIDTH == pytest.approx(16, rel=0.35) and cosine(gap, own) < 0.5
    assert abs(np.corrcoef(257 * after.variance() - 256 * before.variance(), own**2)[0, 1]) < 0.35


def test_the_same_samples_give_the_same_upload_so_that_repeats_average_nothing_away(draw, node_of):
    values, labels = draw(64, 64)
    first, second = (node_of(values[order], labels[order]).upload() for order in (slice(None), slice(None, None, -1)))
    assert first.means == pytest.approx(second.means, abs=1e-4)


def test_two_gradients_of_one_head_in_one_round_differ_by_far_more_than_one_sample(draw, node_of):
    values, labels = draw(64, 65, width=16)
    weights, gradients = trainable(solved([node_of(values, labels).upload()]), 0), []
    for end in (-1, -1, None):
        node = node_of(values[:end], labels[:end])
        node.upload()
        sent = node.work("head", {"head": node.held(weights)}, seed=7, recipe=Recipe(int8=(False,)))
        gradients.append(sent[head.OUT_WEIGHT])
    assert np.array_equal(gradients[0], gradients[1])
    assert np.linalg.norm(gradients[2] - gradients[0]) > 0.05 * np.linalg.norm(gradients[0])


def test_validation_leaves_out_other_samples_once_one_has_come(draw, node_of):
    values, labels = draw(400, 400, width=64)
    node = node_of(values, labels, held_out=(0.25, 0.0))
    weights = solved([node.upload()])
    counts = [node.check(weights)["counts"][:, 0, 0] for _ in range(2)]
    assert counts[0].tolist() == counts[1].tolist()
    for added in range(1, 7):
        more, _ = draw(4 * added, width=64, seed=1)
        node.hold(np.concatenate([values, more]), np.pad(labels, (0, len(more))))
        assert node.scan().held_out == 200 + added
        counts.append(node.check(weights)["counts"][:, 0, 0])
    unchanged_class = np.array(counts)[1:, 1]
    assert np.mean(100 - unchanged_class) == pytest.approx(8, abs=3) and len(set(unchanged_class)) > 3
