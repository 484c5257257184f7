"""Turns ε into noise. Costs are in rho of zero-concentrated differential privacy (zCDP), in which they add up.

Bun and Steinke (2016) give the costs used here: Gaussian noise of deviation s on a sum that one sample moves by at
most 1 costs 1 / 2s², and a mechanism with pure ε costs ε² / 2.
"""

import math
from functools import cache
from statistics import NormalDist

from sunfed.config.privacy import DELTA

NAMES_DELTA = DELTA / 10  # the part that is kept for naming a class by chance


@cache
def rho_for(epsilon: float) -> float:
    """The largest rho that OpenDP finds to be within (ε, δ)."""
    from opendp import combinators, domains, measurements, metrics, mod

    mod.enable_features("contrib")
    space = domains.atom_domain(T=float, nan=False), metrics.absolute_distance(T=float)

    def is_within(deviation: float) -> bool:
        curve = combinators.make_zCDP_to_approxDP(measurements.make_gaussian(*space, deviation))
        return combinators.make_fix_delta(curve, DELTA - NAMES_DELTA).map(1.0)[0] <= epsilon

    return measurements.make_gaussian(*space, mod.binary_search(is_within, bounds=(0.1, 1000.0))).map(1.0)


def deviation_for(rho: float) -> float:
    return 1 / math.sqrt(2 * rho)


def gate_scale(rho: float) -> float:
    """Of both Laplace noises in the sparse vector technique, for counts that a sample can only raise (Lyu, 2017)."""
    return 2 / math.sqrt(2 * rho)


def naming_deviations(epsilon: float, batch: int) -> float:
    """How far a class's noisy count must lie above one sample, in the batch of this number, for it to be named.

    The chances of passing by noise alone add up to so little over all batches that they cost `NAMES_DELTA`.
    """
    return -NormalDist().inv_cdf(NAMES_DELTA / (1 + math.exp(epsilon)) / (batch * (batch + 1)))
