"""Measures the noise of the real jobs on neighbouring data sets, against the exact bound for Gaussian noise.

Two data sets differ in one sample, as far out as clipping allows. With the same seed on both, the difference of their
outputs is that sample's reach, and the spread over seeds is the noise. Their ratio is the μ of Gaussian differential
privacy (Dong and others, 2022), whose squares add up.
"""

import math
from statistics import NormalDist

import numpy as np
import pytest

from sunfed.config.privacy import CHECKS, DELTA
from sunfed.data.sample_index import TRAIN, VALIDATION
from sunfed.privacy import accounting, ledger, noisy_moments
from sunfed.privacy.ledger import Ledger
from sunfed.privacy.noise import Noise
from sunfed.tensors import codec
from support.feature_nodes import solved

EPSILON, RUNS, SLACK = 4.0, 60, 1.35  # the slack on μ is four standard errors, and half the noise doubles μ


def delta_of(mu, epsilon):
    """Exact for Gaussian noise (Balle and Wang, 2018)."""
    cdf = NormalDist().cdf
    return cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * cdf(-mu / 2 - epsilon / mu)


def ledger_of(node):
    return Ledger.unpack(codec.decode(node.blobs.read(node.stock.privacy_ledger)))


def mu_of(with_it, without):
    """Each has a row for every seed. Values that have the same noise pool their spreads."""
    return np.linalg.norm(np.mean(with_it - without, axis=0)) / np.sqrt(without.var(axis=0, ddof=1).mean())


@pytest.mark.parametrize("epsilon", [0.1, 1, 4, 16])
def test_the_accountant_keeps_within_delta_and_wastes_under_a_quarter_of_the_noise(epsilon):
    mu = math.sqrt(2 * accounting.rho_for(epsilon))
    assert delta_of(mu, epsilon) < DELTA - accounting.NAMES_DELTA < delta_of(1.25 * mu, epsilon)


def test_the_shares_add_up_to_the_budget():
    parts = 2 * noisy_moments.RADIUS, noisy_moments.COUNTS, noisy_moments.SUMS, noisy_moments.SCATTER
    assert sum(parts) == pytest.approx(1)


@pytest.mark.parametrize("factor", [1, 0.5])
def test_neighbours_are_as_hard_to_tell_apart_as_promised_and_half_the_noise_is_caught(
    factor, draw, node_of, monkeypatch
):
    normal = Noise.normal
    monkeypatch.setattr(Noise, "normal", lambda noise, *shape: factor * normal(noise, *shape))
    values, labels = np.random.default_rng(0).normal(size=(700, 4)), np.arange(700) % 2
    values *= 3 / np.linalg.norm(values, axis=1, keepdims=True)  # so that the clipping radius hardly varies
    values[:20] *= 1000
    node = node_of(values, labels, held_out=(0.25, 0.0), seed=0, epsilon=EPSILON)
    scanned, books = node.scan(), ledger_of(node)
    splits = books.splits[np.argsort(books.keys)][np.argsort(np.argsort(node.load("train").stamps(np.arange(700))))]
    absent = [np.flatnonzero(splits[:20] == split)[0] for split in (TRAIN, VALIDATION)]
    weights, outputs = solved([node_of(*draw(99, 99, width=4)).upload()]), []
    scale = np.where(np.eye(4, dtype=bool), 1, math.sqrt(2))[np.tri(4, dtype=bool)]
    for rows in (np.arange(700), np.delete(np.arange(700), absent)):
        node.hold(values[rows], labels[rows])
        outputs.append([])
        for node.seed in range(RUNS):
            node.stock = scanned
            node.work("statistics")
            (moments,) = ledger_of(node).moments.values()
            node.stock = scanned
            samples = node.check(weights)["counts"][:, 0, 0]
            outputs[-1].append((moments.counts, moments.sums.ravel(), scale * moments.products, samples))
    measured = [mu_of(*(np.array([run[at] for run in side]) for side in outputs)) for at in range(4)]
    measured[3] *= math.sqrt(2)  # a class's samples are the sum of two cells, each with its own noise
    work_rho = (1 - ledger.GATE - ledger.COUNTING) * accounting.rho_for(EPSILON)
    promised = np.sqrt(
        2 * work_rho * np.array([noisy_moments.COUNTS, noisy_moments.SUMS, noisy_moments.SCATTER, 1 / CHECKS])
    )
    assert (measured < SLACK * promised).tolist() == [factor == 1] * 4 and (measured > promised / SLACK).all()
    assert (delta_of(math.hypot(*measured[:3]), EPSILON) < DELTA) == (factor == 1)


def test_the_noise_that_counts_new_samples_and_finds_their_median_has_the_promised_size():
    noise, rho = Noise(np.random.default_rng(0).bytes), 0.01
    assert np.std(noise.added(np.zeros(4000), 3, rho)) == pytest.approx(3 / math.sqrt(2 * rho), rel=0.05)
    scale = accounting.gate_scale(rho)
    assert (2 / scale) ** 2 / 2 == pytest.approx(rho)  # half of its pure ε for the threshold, and half for the counts
    assert np.mean([abs(noise.laplace(scale)) for _ in range(3000)]) == pytest.approx(scale, rel=0.07)
