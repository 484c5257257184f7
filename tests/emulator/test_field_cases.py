"""Fleets with the field's faults, held against the truth. `benchmarks/field.py` runs them longer, on five seeds."""

import numpy as np
import pytest

from support import field_cases, field_fleets
from support.field_cases import CASES, NEVER
from support.field_fleets import by_class, joined, mixed

SHORT = ["course.head_steps=4", "course.patience=1"]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    known = {}

    def of(name):
        if name not in known:
            known[name] = field_cases.run(tmp_path_factory.mktemp("case") / "run", name, *SHORT)
        return known[name]

    return of


@pytest.mark.parametrize("name", CASES)
def test_a_fault_costs_little_is_named_and_does_not_flatter_the_figure(outcome, name):
    case, found = CASES[name], outcome(name)
    if case.healthy:
        assert found.truth >= outcome(case.healthy).truth - 0.03
    assert list(found.faults) == (["node-1"] if case.faulty else [])
    shown = found.scores.overall
    assert shown.low - 0.01 <= found.truth <= shown.high and shown.value < found.truth + 0.05


def test_classes_that_never_had_sun_count_as_wrong(outcome):
    found = outcome("a sole holder has no sun")
    assert len(found.scores.unlearnt_classes) == 2 and found.scores.overall.high <= 0.8


def test_classes_of_one_burst_each_are_learnt_and_said_to_be_unmeasured(tmp_path):
    random, (site, *_) = np.random.default_rng(0), mixed(0, nodes=1)
    frames = site.where(np.repeat([np.argmax(site.labels == label) for label in range(1, 10)], 24))
    frames = frames._replace(inputs=frames.inputs + random.normal(0, 0.02, frames.inputs.shape))
    found = field_fleets.run(tmp_path / "run", [joined(site.where(site.labels == 0), frames)], *SHORT)
    assert len(found.scores.unmeasured_classes) == 9 and found.scores.overall.value is None
    assert found.scores.overall.low <= found.truth <= found.scores.overall.high and found.truth > 0.4


@pytest.mark.parametrize("pretrained", [True, False])
def test_learning_goes_on_while_a_sole_holder_is_dark_and_its_classes_are_kept(tmp_path, pretrained):
    sites, sun_hours = by_class(0), [(0, 20)] + [(0, NEVER)] * 4
    slow = ["days=6", "budget.pause_s=10800", "round.gather_s=3600", "course.head_steps=8"]
    found = field_fleets.run(tmp_path / "run", sites, *slow, pretrained=pretrained, sun_hours=sun_hours)
    before = [row.record.by_class for row in found.rounds if row.record.by_class and row.at_s < 24 * 3600][-1]
    dark = {str(label) for label in sites[0].labels}

    def change(classes):
        return np.mean([found.recalls[name] - before[name] for name in classes])

    assert any(row.record.adopted and row.record.updates == 4 for row in found.rounds if row.at_s > 24 * 3600)
    assert change(dark) >= -0.03 and change(before.keys() - dark) > 0


@pytest.mark.parametrize("nodes", [11, 20])
def test_every_node_of_a_larger_fleet_trains(tmp_path, nodes):
    found = field_fleets.run(tmp_path / "run", mixed(0, nodes), "days=1", pretrained=False)
    assert all(member.has_trained for member in found.roster.members.values()) and found.truth >= 0.93


def test_the_first_round_waits_for_the_first_nodes(tmp_path):
    found = field_fleets.run(tmp_path / "run", mixed(0, 3), "round.first_nodes=3", "rounds=1")
    assert found.rounds[0].record.updates == 3
