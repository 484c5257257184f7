"""The fleets that the tests and `benchmarks/field.py` run. The first node is the one with the fault."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sunfed.data.dataset import ranks_in_class
from support import field_fleets
from support.field_fleets import Data, by_class, digits, joined, mixed, with_look

NEVER = 999  # an hour after the end of any run
FIRST_BY_SIX_HOURS = [(0, NEVER)] + [(6, NEVER)] * 4


class Case(NamedTuple):
    sites: Callable  # of a seed
    healthy: str | None = None  # the case that is the same fleet without the fault
    faulty: bool = False  # the first node must be named
    sun_hours: list | None = None
    has_looks: bool = False


def _first(change):
    def sites(seed):
        first, *others = mixed(seed)
        return [change(first, np.random.default_rng(seed)), *others]

    return sites


def _dead(data, random):
    return data._replace(inputs=random.normal(0, 0.01, data.inputs.shape))


def _unscaled(data, _random):
    return data._replace(inputs=255 * data.inputs)


def _shifted(data, _random):
    return data._replace(labels=(data.labels + 1) % 10)


def _flooded(data, random):
    rows = random.integers(5, size=3000)
    return joined(data, Data(data.inputs[rows] + random.normal(0, 0.02, (3000, 64)), data.labels[rows]))


def _with_rare_classes(_data, _random):
    train = digits("train")
    return train.where(ranks_in_class(train.labels) < np.where(train.labels < 2, 60, 15))


def _looks(seed):
    return [with_look(data, look) for look, data in enumerate(mixed(seed, 4))]


CASES = {
    "healthy": Case(mixed),
    "two classes a node": Case(by_class, "healthy"),
    "rare classes": Case(_first(_with_rare_classes), "healthy"),
    "dead sensor, first": Case(_first(_dead), "healthy", True, FIRST_BY_SIX_HOURS),
    "unscaled sensor, first": Case(_first(_unscaled), "healthy", True, FIRST_BY_SIX_HOURS),
    "shifted labels": Case(_first(_shifted), "healthy", True),
    "shifted labels, first": Case(_first(_shifted), "healthy", True, FIRST_BY_SIX_HOURS),
    "flood of near-copies": Case(_first(_flooded), "healthy", True),
    "four looks": Case(_looks, has_looks=True),
    "four looks, late": Case(_looks, "four looks", sun_hours=[(at, NEVER) for at in (0, 1, 5, 25)], has_looks=True),
    "a sole holder has no sun": Case(by_class, sun_hours=[(NEVER, NEVER)] + [(0, NEVER)] * 4),
}


def run(folder, name, *settings, pretrained=True, seed=0):
    case = CASES[name]
    test = joined(*(with_look(digits("test"), look) for look in range(4))) if case.has_looks else None
    sites = case.sites(seed)
    return field_fleets.run(
        folder, sites, *settings, pretrained=pretrained, test=test, sun_hours=case.sun_hours, seed=seed
    )
