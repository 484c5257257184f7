"""Each of ECA-FL's equations against a value worked out by hand."""

import random

import numpy as np
import pytest

from sunfed.config.methods import SelectionSettings
from sunfed.config.radio import Radio
from sunfed.tensors import deltas
from sunfed_agent.control.costs import work_cost
from sunfed_coordinator import selection
from sunfed_coordinator.aggregation.fedavg import Average
from sunfed_coordinator.selection import Candidate, Occasion
from sunfed_emulator import api
from sunfed_emulator.devices import city_profile

RADIO = Radio(rate_bps=4e6, transmit_w=0.5, receive_w=0.1, payload_bits=2e6)


def select(candidates, **settings):
    settings = SelectionSettings(rule="eca-fl", floor_share=0.1, **settings)
    return selection.select(settings, candidates, Occasion(100, 5, (), random.Random(0)))


def test_latency():
    assert RADIO.latency_s(1, 1) == pytest.approx(1.000128)  # (2e6 + 2e6 + 512) / 4e6


def test_communication_energy():
    assert RADIO.energy_j(1, 1) == pytest.approx(0.300064)  # 0.1 W for 0.5 s, and 0.5 W for 0.500128 s


def test_computation_energy():
    cost = work_cost(city_profile(cycle_j=3e-9, sample_cycles=1000), "train", 32, macs=5696, samples=5 * 240)
    assert cost.energy_j == pytest.approx(0.0036)  # 3e-9 * 1000 * 5 epochs * 240 samples


def test_score():
    assert selection.score(0.5, 10, 1, 4, alpha=0.6) == pytest.approx(0.13)  # 0.6 * 0.05 + 0.4 * 0.25


@pytest.mark.parametrize(("residual_j", "epochs"), [(30, 5), (20, 5), (14, 4), (13, 3), (10, 3), (1, 1)])
def test_adaptive_epochs(residual_j, epochs):
    assert selection.adaptive_epochs(5, residual_j, 20) == epochs  # 5, 5, 3.5, 3.25, 2.5 and 0.25 before rounding


@pytest.mark.parametrize(("residual_j", "cost_j", "eligible"), [(2, 1, True), (1.99, 1, False), (3, 3.01, False)])
def test_safety_floor(residual_j, cost_j, eligible):
    assert selection.is_eligible(Candidate("a", residual_j, 20, cost_j, 1), 0.1) is eligible


@pytest.mark.parametrize(("threshold", "invited"), [(0.025, 5), (0.145, 14), (0.9, 20)])
def test_threshold_and_bounds(threshold, invited):
    """With alpha 1, node k scores k / 100."""
    nodes = [Candidate(f"{k:03}", 100, 100, k, 1) for k in range(100, 0, -1)]
    assert list(select(nodes, alpha=1, threshold=threshold)) == [f"{k:03}" for k in range(1, invited + 1)]


def test_latency_is_scored_against_the_rounds_upper_quartile():
    """Latencies of 1 to 101 s give a T_max of 76 s, and 0.14 of that is 10.64 s."""
    assert len(select([Candidate(str(k), 10, 10, 1, k) for k in range(1, 102)], alpha=0)) == 10


def test_fedavg_weighs_by_samples():
    model = {"w": np.zeros(2, np.float32)}
    mean = Average(model)
    for samples, change in ((100, [4, 0]), (300, [0, 8])):
        mean.add([deltas.Change("w", np.array(change, np.float32), ...)], samples)
    assert mean.deltas()["w"].tolist() == [1, 6]


def test_a_runs_accounts(tmp_path):
    """Two rounds in which 5 of 10 like devices take part."""
    city = {"battery_j": [20, 20], "transmit_w": [0.5, 0.5], "cycle_j": [3e-9, 3e-9], "sample_cycles": [1e3, 1e3]}
    settings = {"method": "random", "rounds": 2, "fleet.nodes": 10, "city": city, "link": {"spread": 0, "jitter": 0}}
    summary = api.emulate("smart-city", tmp_path, settings | {"task": {"per_class": 40, "min_samples": 20}})
    # Each has 20 samples: 0.5 W * 2,000,512 bits / 2e6 bit/s + 3e-9 * 1000 * 5 * 20.
    assert summary["learning_energy_j"] == pytest.approx(10 * (0.500128 + 0.0003))
    assert 8 * (summary["bytes_up"] + summary["bytes_down"]) == pytest.approx(10 * 4e6 + 20 * 512, abs=10 * 512)
