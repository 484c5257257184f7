import numpy as np
import pytest

from sunfed.errors import PeerError
from sunfed.tensors import head, head_gradient
from sunfed.tensors.moments import Moments
from sunfed_coordinator.aggregation import fedavg, head_steps, lda
from sunfed_coordinator.state.progress import ClientUpdate

NAMES = ("a", "b", "c")


def draw(counts, seed=0, width=24):
    centres = np.random.default_rng(99).normal(0, 0.6, (len(counts), width))
    labels = np.repeat(np.arange(len(counts)), counts)
    return (3 + centres[labels] + np.random.default_rng(seed).normal(size=(len(labels), width))).astype("f4"), labels


def solved(moments):
    return lda.solve(moments, NAMES, lda.standardisation(moments))


def test_the_head_equals_a_fit_on_pooled_data_whatever_the_split_and_a_share_can_be_taken_out():
    features, labels = draw([200, 200, 200])
    stranger, total = Moments.of(*draw([50, 50, 0], seed=1), NAMES), Moments.empty(24)
    total.add(stranger)
    for rows in np.array_split(np.arange(600)[::-1], 5):
        total.add(Moments.unpack(Moments.of(features[rows], labels[rows], NAMES).pack(), 24))
    total.add(stranger, -1)

    standard = (features - features.mean(axis=0)) / np.sqrt(features.var(axis=0) + 0.01 * features.var(axis=0).mean())
    centres = np.array([standard[labels == label].mean(axis=0) for label in range(3)])
    covariance = np.cov((standard - centres[labels]).T, bias=True) + 0.5 * 24 / 600 * np.eye(24)
    assert solved(total)[head.WEIGHT] == pytest.approx(0.15 * np.linalg.solve(covariance, centres.T).T, abs=1e-3)


def test_a_class_a_hundred_times_rarer_is_recalled_as_well_as_the_rest():
    features, labels = draw([500, 500, 500], seed=1)
    right = head.logits(solved(Moments.of(*draw([2000, 2000, 20]), NAMES)), features).argmax(axis=1) == labels
    assert min(right[labels == label].mean() for label in range(3)) > 0.88


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda it: it.sums.__setitem__((0, 0), np.nan), "NaN"),
        (lambda it: it.counts.__setitem__(0, 10**9), "count"),
        (lambda it: it.counts.__setitem__(0, -40), "count"),
        (lambda it: it.sums.__imul__(3), "negative variance"),
        (lambda it: it.products.__setitem__(1, 1e5), "negative variance"),
        (lambda it: it.products.__imul__(1e4), "far from the fleet's"),
    ],
)
def test_statistics_that_no_data_could_give_are_refused(spoil, words):
    fleet, moments = (Moments.unpack(Moments.of(*draw([40, 40], seed), NAMES).pack(), 24) for seed in range(2))
    lda.verify(moments, 1000, fleet)
    spoil(moments)
    with pytest.raises(PeerError, match=words):
        lda.verify(moments, 1000, fleet)


def test_honest_statistics_of_fewer_samples_than_features_are_taken():
    features, labels = draw([32, 32], width=1024)
    lda.verify(Moments.unpack(Moments.of(features + 100, labels, NAMES).pack(), 1024), 1000, None)


def test_the_heads_gradient_matches_finite_differences(monkeypatch):
    monkeypatch.setattr(head_gradient, "INPUT_DROPOUT", 0)
    monkeypatch.setattr(head_gradient, "HIDDEN_DROPOUT", 0)
    random, (features, labels) = np.random.default_rng(0), draw([20, 20, 20])
    weights = head_steps.trainable(solved(Moments.of(features, labels, NAMES)), 0)
    weights[head.OUT_WEIGHT] = random.normal(0, 0.1, (3, 256))
    importance = random.uniform(1, 2, 60)

    def loss(weights):
        logits = head.logits(weights, features.astype(float))
        log_odds = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return -np.average(0.9 * log_odds[np.arange(60), labels] + 0.1 * log_odds.mean(axis=1), weights=importance)

    for name, slope in head_gradient.gradient(weights, features, labels, importance, random).items():
        step = random.normal(0, 1e-7, slope.shape)
        assert loss(weights | {name: weights[name] + step}) - loss(weights) == pytest.approx(
            (slope * step).sum(), rel=1e-3
        )


def test_drawn_samples_weigh_each_class_by_this_nodes_share_of_it():
    targets = np.repeat([0, 1], [5000, 20])
    chosen, importance = head_gradient.draw(targets, np.array([10_000, 20, 300]), 1000, np.random.default_rng(0))
    assert np.bincount(targets[chosen], importance) == pytest.approx([0.5, 1], rel=1e-4)


def averaged(model, *updates):
    blobs = {f"n{at}": update for at, (update, _, _) in enumerate(updates)}
    parts = [ClientUpdate(node=f"n{at}", blob=f"n{at}", samples=n, age=age) for at, (_, n, age) in enumerate(updates)]
    return fedavg.average(model, parts, blobs.__getitem__, lambda part, _: part.samples)


def test_each_weight_is_averaged_over_the_nodes_that_held_it():
    kept = {"w@kept0": np.array([0, 2], np.int32)}
    whole, pruned = {"w": np.array([1, 1, 1], "f4")}, {"w": np.array([5, 9], "f4"), **kept}
    model = {"w": np.ones(3, "f4")}
    assert averaged(model, (whole, 30, 0), (pruned, 10, 0))[0]["w"].tolist() == [2, 1, 3]
    assert averaged(model, (pruned, 10, 0))[0]["w"].tolist() == [5, 0, 9]


def test_a_late_update_moves_the_model_less():
    assert averaged({"w": np.ones(1, "f4")}, ({"w": np.ones(1, "f4")}, 10, 3))[0]["w"].tolist() == [0.5]


@pytest.mark.parametrize(
    "bad", [{"w": [np.nan, 0]}, {"w": [0, 0, 0]}, {"w": [1e6, 0]}, {"w": [9, 9]}, {"w": [1e38, 1e38]}, {"v": [0, 0]}]
)
def test_a_bad_update_is_refused_with_its_node_named_and_leaves_no_trace(bad):
    good = {"w": np.array([0.01, 0.02], "f4")}, 10, 0
    bad = {name: np.array(values, "f4") for name, values in bad.items()}, 10, 0
    change, refused = averaged({"w": np.ones(2, "f4")}, good, bad, good)
    assert list(refused) == ["n1"] and change["w"] == pytest.approx([0.01, 0.02])
