"""Which nodes' statistics are outvoted."""

import numpy as np
import pytest

from sunfed.tensors.moments import Moments
from sunfed.tensors.sketch import Sketch
from sunfed_coordinator.aggregation.screening import Site, screen

NAMES, WIDTH, SAMPLES = tuple("abcdef"), 96, 300
CENTRES = np.random.default_rng(99).normal(0, 0.7, (len(NAMES), WIDTH))


def site(seed, change=lambda features, _random: features, shift=0, classes=6):
    random, labels = np.random.default_rng(seed), np.arange(SAMPLES) % classes
    features = change(2 + CENTRES[labels] + random.normal(size=(SAMPLES, WIDTH)), random)
    sent = Sketch.of(Moments.of(features, (labels + shift) % classes, NAMES)).pack()
    return Site.of(Sketch.unpack(sent, WIDTH))


def fleet(nodes=4):
    return {f"n{seed}": site(seed) for seed in range(nodes)}


FAULTS = {
    "dead": ({"change": lambda it, _: np.ones_like(it)}, "the same features"),
    "black": ({"change": lambda it, _: np.zeros_like(it)}, "the same features"),
    "noise": ({"change": lambda it, random: random.normal(size=it.shape)}, "no different from each other"),
    "too large": ({"change": lambda it, _: it * 255}, "scaling"),
    "too small": ({"change": lambda it, _: it / 255}, "scaling"),
    "shifted labels": ({"shift": 1}, "labels disagree"),
    "shifted labels and another look": ({"shift": 1, "change": lambda it, _: it + 1}, "labels disagree"),
}


@pytest.mark.parametrize("others", [2, 4])
@pytest.mark.parametrize(("fault", "words"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_node_is_named_wherever_it_stands_in_name_and_order(fault, words, others):
    sound, faulty = fleet(others), site(9, **fault)
    for name in ("a", "z"):
        first, last = screen({name: faulty} | sound), screen(dict(reversed(sound.items())) | {name: faulty})
        assert first == last and list(first.left_out) == [name] and words in first.left_out[name]
        assert not first.repetitive


def test_two_faulty_nodes_of_seven_are_both_named():
    assert screen(fleet(5) | {"x": site(8, shift=1), "y": site(9, shift=2)}).left_out.keys() == {"x", "y"}


def test_a_flood_of_near_copies_counts_for_little_and_is_not_left_out():
    flood = site(9, lambda it, random: it[np.arange(SAMPLES) % 12] + random.normal(0, 0.01, it.shape))
    verdicts = screen(fleet() | {"flood": flood})
    assert list(verdicts.repetitive) == ["flood"] and not verdicts.left_out


@pytest.mark.parametrize(
    "look",
    [
        lambda it, random: it + random.normal(0, 3, WIDTH),
        lambda it, random: it * random.uniform(0.3, 2, WIDTH),
        lambda it, random: 0.4 * it + 0.6 * CENTRES[0],
        lambda it, random: it + random.normal(0, 2, it.shape),
    ],
    ids=["moved", "stretched", "drawn towards one class", "noisy"],
)
@pytest.mark.parametrize("classes", [2, 6])
def test_a_site_that_only_looks_different_passes(look, classes):
    assert screen(fleet() | {"other": site(9, look, classes=classes)}) == ({}, {})


def test_two_nodes_cannot_outvote_each_other_but_a_dead_sensor_shows_alone():
    assert screen({"x": site(0), "y": site(1, shift=1)}) == ({}, {})
    assert list(screen({"x": site(0, **FAULTS["dead"][0])}).left_out) == ["x"]


def test_empty_statistics_have_no_vote():
    empty = Site.of(Sketch.of(Moments.empty(WIDTH)))
    assert screen({"x": empty}) == screen(fleet(2) | {"x": empty}) == screen({}) == ({}, {})


def noisy(seed, variance, **fault):
    plain, random = site(seed, **fault), np.random.default_rng(seed)
    counts, noise = plain.groups.astype(np.int64), np.full(len(plain.classes), variance)
    means = plain.means + random.normal(0, np.sqrt(variance), plain.means.shape)
    return Site.of(Sketch(plain.classes, counts, counts, means, np.zeros((0, WIDTH)), plain.variance, noise))


@pytest.mark.parametrize("variance", [0.05, 1, 100])
def test_declared_noise_gets_no_node_left_out_or_named(variance):
    assert screen(fleet(2) | {f"p{seed}": noisy(seed, variance) for seed in range(5, 9)}) == ({}, {})


def test_wrong_labels_show_through_a_little_noise_and_much_noise_does_not_hide_anothers():
    assert list(screen(fleet(3) | {"p": noisy(5, 0.05, shift=1)}).left_out) == ["p"]
    assert list(screen(fleet(3) | {"p": noisy(5, 100), "x": site(9, shift=1)}).left_out) == ["x"]


def test_a_large_node_whose_directions_leave_no_rest_is_not_taken_for_a_flood():
    labels = np.arange(32 * WIDTH) % len(NAMES)
    features = 2 + CENTRES[labels] + np.random.default_rng(0).normal(size=(len(labels), WIDTH))
    assert screen(fleet() | {"large": Site.of(Sketch.of(Moments.of(features, labels, NAMES)))}) == ({}, {})
