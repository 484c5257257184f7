"""A node with `privacy.epsilon`, through its real jobs and with its ledger on disk."""

import os
import shutil

import numpy as np
import pytest

from sunfed.config.classes import ClassSettings
from sunfed.config.privacy import CHECKS, PrivacySettings
from sunfed.errors import InputError
from sunfed.privacy import ledger_file
from sunfed.protocol.jobs import DataSummary, Held, ScanData
from support.feature_nodes import accuracy, solved


@pytest.fixture(autouse=True)
def system_bytes(monkeypatch):
    """Seeded, so that no test fails by chance. It counts what is drawn."""
    random, drawn = np.random.default_rng(0), []
    monkeypatch.setattr(os, "urandom", lambda count: drawn.append(count) or random.bytes(count))
    return drawn


@pytest.fixture
def node(draw, node_of):
    return node_of(*draw(500, 500), held_out=(0.2, 0.0), epsilon=4)


def ledger_of(node):
    return ledger_file.LedgerFile(node.state, node.key).load()


def test_its_noise_is_the_systems_and_is_declared_and_its_head_is_good(node, draw, system_bytes):
    sketch, (values, labels) = node.upload(), draw(500, 500)
    assert sum(system_bytes) > 16 * sketch.means.size
    errors = sketch.means - [values[labels == label].mean(axis=0) for label in (0, 1)]
    assert np.sqrt(sketch.noise.mean()) / 2 < errors.std() < 3 * np.sqrt(sketch.noise.mean())
    assert sketch.variance().mean() == pytest.approx(1, rel=0.25) and accuracy(solved([sketch]), values, labels) > 0.99


def test_its_figures_are_noisy_and_follow_no_single_file(node, draw):
    first = node.scan()
    training = int((ledger_of(node).splits == 0).sum())
    assert 0 < abs(first.samples - training) < 30 and first.independent is None and not first.picture_pixels
    (values, labels), (more, _) = draw(500, 500), draw(3, seed=1)
    node.hold(np.concatenate([values[1:], more]), np.concatenate([labels[1:], [0, 1, 2]]))
    assert node.scan().figures() == first.figures()


def test_a_class_of_a_few_samples_is_not_named_until_more_have_come(draw, node_of):
    values, labels = draw(500, 500, 3)
    node = node_of(values, labels, held_out=(0.2, 0.0), epsilon=4)
    sketch = node.upload()
    assert sketch.classes == node.stock.classes == ("0", "1") and len(node.check(solved([sketch]))["counts"]) == 2
    more, rare = draw(0, 0, 300, seed=1)
    node.hold(np.concatenate([values, more]), np.concatenate([labels, rare]))
    assert node.upload().classes == ("0", "1", "2")


def test_a_small_node_tells_nothing_and_says_how_many_it_needs(draw, node_of):
    node = node_of(*draw(20, 20), epsilon=1)
    assert node.upload() is None and (node.stock.samples, node.stock.classes) == (0, ())
    assert node.stock.privacy.is_unused and node.stock.privacy.batch_samples == 376


def test_each_sample_pays_once_whatever_is_asked_relabelled_or_brought_back(node, draw):
    first, (values, labels) = node.upload(), draw(500, 500)
    node.stock = DataSummary()  # the store is lost, and the ledger is not
    assert node.upload().means.tolist() == first.means.tolist()
    for held in ((values[:100], labels[:100]), (values, 1 - labels)):
        node.hold(*held)
        assert node.upload().means.tolist() == first.means.tolist()
    assert node.work("statistics", {"backbone": Held(model="c" * 64, blob="c" * 64)}) is None
    more, _ = draw(400, seed=1)
    node.hold(np.concatenate([values, more]), np.pad(labels, (0, 400)))
    second = node.upload()
    assert second.means[1].tolist() == first.means[1].tolist()
    assert second.counts[0] - first.counts[0] == pytest.approx(320, abs=35)
    assert node.stock.privacy.spent_samples == pytest.approx(1120, abs=50) and not node.stock.backlog


def test_a_sample_that_is_hidden_while_its_batch_closes_joins_no_later_one(draw, node_of):
    values, labels = draw(400, 10)
    node = node_of(values[390:], labels[390:], epsilon=4)
    node.scan()
    node.hold(values, labels)
    job = ScanData(stock=node.stock, held_out=(0.0, 0.0), privacy=node.privacy, classes=ClassSettings(drop=("1",)))
    assert node.run(job).classes == ("0",) and ledger_of(node).batches.tolist() == [0] * 410


def test_work_spread_over_days_is_sent_whole_and_with_one_draw_of_noise(node):
    due = node.scan().unseen
    assert node.work("statistics", max_samples=300) is None and node.stock.unseen == due - 300
    assert node.work("statistics", stop=lambda _done: True) is None and not ledger_of(node).is_spent.any()
    assert node.work("statistics", max_samples=node.stock.unseen)["counts"].sum() == pytest.approx(800, abs=45)


def test_validation_is_noisy_has_no_ranges_and_ends_with_its_budget(node):
    weights = solved([node.upload()])
    reports = [node.check(weights, ranges=True) for _ in range(CHECKS)]
    samples = np.array([report["counts"][:, 0, 0] for report in reports])
    assert samples.mean() == pytest.approx(100, abs=15) and "ranges" not in reports[0]
    assert samples.var(axis=0, ddof=1).mean() == pytest.approx(2 * reports[0]["noise"], rel=0.7)
    assert node.stock.privacy.checks_left == node.stock.held_out == 0
    with pytest.raises(InputError, match="no privacy budget left"):
        node.check(weights)


@pytest.mark.parametrize("work", ["head", "train"])
def test_the_worker_itself_refuses_gradients(node, work):
    node.upload()
    with pytest.raises(InputError, match="covers no gradients"):
        node.work(work)


def test_a_lower_epsilon_holds_for_what_has_not_been_paid(node, draw, node_of):
    node.scan()
    node.privacy = PrivacySettings(epsilon=2)
    assert (
        node.upload().noise.mean() > 3 * node_of(*draw(500, 500), held_out=(0.2, 0.0), epsilon=4).upload().noise.mean()
    )
    node.privacy = PrivacySettings(epsilon=0.5)  # counting alone has cost more
    assert node.scan().privacy.checks_left == 0


@pytest.mark.parametrize("fault", ["deleted", "damaged", "restored"])
def test_a_key_whose_ledger_is_lost_or_older_counts_as_spent(node, fault):
    node.scan()
    path, before = node.state / ledger_file.FILE_NAME, node.stock
    old = path.read_bytes()
    node.upload()
    if fault == "deleted":
        shutil.rmtree(node.state)
    else:
        path.write_bytes(old if fault == "restored" else path.read_bytes()[:-1])
    node.stock = before if fault == "restored" else DataSummary()
    with pytest.raises(InputError, match="counts as spent"):
        node.work("statistics")
    assert node.scan().privacy.is_lost and not node.stock.backlog
    path.unlink(missing_ok=True)
    assert node.scan().privacy.is_lost
    node.key.write_text("a new key")
    node.state.mkdir(exist_ok=True)
    assert not node.scan().privacy.is_lost


@pytest.mark.parametrize("writes", [0, 1])
def test_a_power_cut_around_the_ledgers_writes_neither_loses_nor_repeats_a_payment(node, monkeypatch, writes):
    node.scan()
    write, left = ledger_file.write_atomically, iter(range(writes))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(ledger_file, "write_atomically", lambda *it: (next(left), write(*it)))
        node.work("statistics")
    sketch = node.upload()
    assert not node.stock.privacy.is_lost and sketch.counts.sum() == pytest.approx(800, abs=45)


def test_a_mark_that_cannot_be_written_stops_all_work(node):
    (node.key.parent / ledger_file.MARKS).write_text("in the way")
    with pytest.raises(InputError, match="privacy-marks cannot be"):
        node.scan()
