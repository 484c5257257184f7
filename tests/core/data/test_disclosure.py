import itertools
import math
from collections import Counter

import numpy as np
import pytest

from sunfed.config.methods import Recipe
from sunfed.config.privacy import PrivacySettings
from sunfed.config.task import TaskSettings, WorkerConfig
from sunfed.data.disclosure import NEVER, DisclosureLog, next_change
from sunfed.data.sample_index import Samples
from sunfed.learning.jobs.runner import JobRunner
from sunfed.protocol.jobs import Create, Held, WorkJob
from sunfed.protocol.model_card import TrainConfig
from sunfed.storage.blobs import Blobs

CLASSES = ("fox", "deer", "owl", *(f"rare-{number}" for number in range(17)))


def change_for(releases, files, cached=None, max_unseen=math.inf, **settings):
    """`files` maps each sample's key to its label."""
    keys, labels = np.array(list(files), np.uint64), np.array(list(files.values()), np.int64)
    samples = Samples(np.arange(len(keys)), keys, labels, np.zeros(len(keys), np.int8), np.arange(len(keys)))
    is_cached = (
        (lambda keys: np.ones(len(keys), bool)) if cached is None else (lambda keys: np.isin(keys, list(cached)))
    )
    return next_change(releases, samples, CLASSES, is_cached, max_unseen, PrivacySettings(**settings))


def files_of(*counts, first=1):
    return dict(enumerate((label for label, count in enumerate(counts) for _ in range(count)), first))


def covered(releases):
    now = releases.removed == NEVER
    return list(zip(releases.keys[now].tolist(), releases.labels[now].tolist(), strict=True))


def test_too_few_samples_stay_on_the_node_and_their_classes_are_named():
    change = change_for(DisclosureLog(), files_of(40, 23))
    assert (change.size, change.held_back) == (0, ("fox", "deer"))
    change = change_for(DisclosureLog(), files_of(48, 16, 15))
    assert (change.size, change.held_back) == (64, ("owl",))


@pytest.mark.parametrize(
    ("counts", "settings", "size", "lacking"),
    [
        ((40, 20), {}, 0, {"fox": 4, "deer": 4}),
        ((40, 20, 9), {}, 0, {"fox": 4, "deer": 4, "owl": 7}),
        ((30, 9), {}, 0, {"fox": 34, "deer": 25}),
        ((70, 9), {}, 70, {"deer": 7}),
        ((12, 5, 3), {"upload_samples": 16, "class_samples": 4}, 17, {"owl": 1}),
        ((300, 70), {"upload_samples": 200, "class_samples": 100}, 300, {"deer": 30}),
    ],
)
def test_the_hold_back_is_a_setting_and_says_how_many_more_a_class_needs(counts, settings, size, lacking):
    change = change_for(DisclosureLog(), files_of(*counts), **settings)
    assert (change.size, dict(zip(change.held_back, change.lacking, strict=True))) == (size, lacking)
    for name, more in lacking.items():
        for added in (more - 1, more):
            grown = [count + added * (CLASSES[at] == name) for at, count in enumerate(counts)]
            assert (name in change_for(DisclosureLog(), files_of(*grown), **settings).held_back) == (added < more)


def test_new_samples_wait_until_there_are_enough_of_them():
    first = change_for(DisclosureLog(), files_of(100, 100)).after
    assert change_for(first, files_of(100, 100) | files_of(63, first=1000)).size == 0
    change = change_for(first, files_of(100, 100) | files_of(64, 1, first=1000))
    assert (change.size, change.held_back) == (64, ("deer",))


def test_deleting_all_but_one_of_an_upload_does_not_expose_the_one():
    first = change_for(DisclosureLog(), files_of(100)).after
    second = change_for(first, files_of(100) | files_of(100, first=1000)).after
    assert change_for(second, files_of(100) | files_of(1, first=1000)).size == 0


@pytest.mark.parametrize(("added", "deleted", "counts"), [(3, 0, [100, 300]), (0, 1, [84, 252]), (70, 0, [170, 300])])
@pytest.mark.parametrize("first_day", [0, 128])
def test_a_new_generation_covers_the_same_samples_or_far_from_them(added, deleted, counts, first_day):
    releases = change_for(DisclosureLog(), files_of(100, 300)).after.followed_by(DisclosureLog())
    files = files_of(100 - deleted) | files_of(0, 300, first=101) | files_of(added, first=1000)
    for budget in (first_day, math.inf):
        releases = change_for(releases, files, [key for key, _ in covered(releases)], budget).after
    assert np.bincount([label for _, label in covered(releases)]).tolist() == counts
    assert change_for(releases, files).size == 0


def test_a_short_budget_reaches_every_class():
    change = change_for(DisclosureLog(), files_of(1000, 1000, 20), cached=(), max_unseen=100)
    assert Counter(change.add.labels.tolist()) == {0: 48, 1: 32, 2: 20}


@pytest.mark.parametrize("seed", range(40))
def test_any_two_uploads_differ_by_many_samples_or_none_and_no_sample_counts_twice(seed):
    random = np.random.default_rng(seed)
    files, cached, releases, keys = {}, set(), DisclosureLog(), itertools.count(1)
    uploads, summed = [set()], Counter()
    for _ in range(25):
        files |= {next(keys): int(random.choice(3, p=[0.7, 0.25, 0.05])) for _ in range(random.integers(60))}
        for key in random.permutation(list(files))[: random.choice([0, 0, 3, 30, 90])].tolist():
            if random.random() < 0.5:
                del files[key]
            else:
                files[key] = int(random.integers(3))
        if seed >= 20 and random.random() < 0.25:  # a new generation
            releases, cached, summed = releases.followed_by(DisclosureLog()), set(), Counter()
        budget = random.choice([20, 100, 10_000])
        change = change_for(releases, files, cached, budget)
        assert change.unseen <= budget
        if not change.size:
            continue
        assert all(key in files or key in cached for key in change.add.keys.tolist())
        assert cached.issuperset(change.remove.keys.tolist())
        summed = Counter() if change.afresh else summed
        summed.update(zip(change.add.keys.tolist(), change.add.labels.tolist(), strict=True))
        summed.subtract(zip(change.remove.keys.tolist(), change.remove.labels.tolist(), strict=True))
        cached |= set(change.add.keys[: None if seed % 2 else 30].tolist())
        releases = DisclosureLog.unpack(change.after.pack())
        assert +summed == Counter(covered(releases)) and not -summed
        assert len({key for key, _ in covered(releases)}) == len(covered(releases))
        uploads.append(set(covered(releases)))
    assert len(uploads) > 1
    for one, other in itertools.combinations(uploads, 2):
        by_class = Counter(label for _, label in one ^ other)
        assert not by_class or (by_class.total() >= 64 and min(by_class.values()) >= 16)


@pytest.mark.parametrize(("budget", "counts"), [(120, {8: 60, 9: 60}), (64, {8: 32, 9: 32})])
def test_no_pass_is_spent_on_a_class_that_is_too_small_to_release(budget, counts):
    change = change_for(DisclosureLog(), files_of(*[15] * 8, 60, 60), cached=(), max_unseen=budget)
    assert Counter(change.add.labels.tolist()) == counts


@pytest.mark.parametrize("seed", range(30))
def test_the_promised_passes_release_what_was_promised_as_a_long_tailed_folder_changes(seed):
    random = np.random.default_rng(seed)
    shares = random.permutation(1 / np.arange(1, len(CLASSES) + 1) ** 1.3)
    files, cached, releases, keys = {}, set(), DisclosureLog(), itertools.count(1)
    for _ in range(12):
        labels = random.choice(len(CLASSES), random.integers(250), p=shares / shares.sum())
        files |= {next(keys): int(label) for label in labels}
        for key in random.permutation(list(files))[: random.choice([0, 0, 5, 80])].tolist():
            if random.random() < 0.5:
                del files[key]
            else:
                files[key] = int(random.integers(len(CLASSES)))
        if random.random() < 0.2:
            releases, cached = releases.followed_by(DisclosureLog()), set()
        elif random.random() < 0.2:
            cached = set()
        promised = change_for(releases, files, cached)
        kept = change_for(releases, files, cached, promised.unseen)
        assert (kept.size, covered(kept.after)) == (promised.size, covered(promised.after))
        budget = int(random.integers(64, 200))
        short = change_for(releases, files, cached, budget)
        assert short.unseen <= budget and set(short.add.keys.tolist()) - cached <= set(promised.add.keys.tolist())
        if promised.size and not releases.uploads and not cached:
            assert short.size >= 64
        releases, cached = short.after, cached | set(short.add.keys.tolist())
    assert releases.uploads


@pytest.mark.parametrize("samples", [15, 16])
def test_an_update_over_a_few_samples_stays_on_the_node(tmp_path, samples):
    trainer, recipe = JobRunner(WorkerConfig(task=TaskSettings(), folder=str(tmp_path)), Blobs(tmp_path)), Recipe()
    trainer.context.rows = lambda _shard: np.arange(samples)
    first = trainer.run(Create(recipe=recipe))
    fields = {"config": TrainConfig(epochs=1, batch=16), "recipe": recipe}
    worked = trainer.run(
        WorkJob(
            work="train",
            card=first.card,
            models={"trained": Held(model=first.weights.digest, blob=first.weights.digest)},
            **fields,
        )
    )
    assert (worked.update is not None) == (samples == 16)
