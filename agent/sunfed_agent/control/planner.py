"""One joint search for the most useful configuration that fits the margin: the energy paper's equation 4."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from sunfed.jobs import Card, Config, Cost, Size
from sunfed.methods import Recipe
from sunfed.profile import Profile, Work
from sunfed.radio import Radio


class Option(NamedTuple):
    config: Config
    work: Cost
    up_bytes: int


class Plan(NamedTuple):
    option: Option
    energy_j: float  # work and radio
    latency_s: float  # radio alone


class Limits(NamedTuple):
    energy_j: float
    time_s: float = math.inf
    epochs: int | None = None


def utility(config: Config) -> float:
    """The paper leaves U open, and asks that it grow with epochs and batch size and fall with compression.

    Epochs have diminishing returns, pruning costs capacity, and distillation wins half of that back. INT8 loses
    nothing once its rounding error is fed back, so it wins whenever it is cheaper: "whenever possible", as the
    paper has it.
    """
    capacity = 1 - config.prune * (0.25 if config.distill else 0.5)
    return math.log2(1 + config.epochs) * capacity * (1 + 0.01 * math.log2(config.batch))


def work_cost(profile: Profile, work: Work, batch: int, macs: float, samples: float) -> Cost:
    row = profile.row(work, batch)
    time_s = samples * (row.sample_s + row.gmac_s * macs / 1e9)
    return Cost(energy_j=time_s * row.extra_w, time_s=time_s)


def wire_bytes(size: Size, int8: bool) -> int:
    return size.values * (1 if int8 else 4)


def table(card: Card, recipe: Recipe, profile: Profile, samples: int) -> list[Option]:
    """Cost every configuration that the recipe allows and the model supports."""
    sizes = [size for size in card.sizes if size.prune in recipe.prune] or card.sizes[:1]
    options = []
    for epochs, batch, size, int8, distill in itertools.product(
        recipe.epochs, recipe.batch, sizes, recipe.int8, recipe.distill
    ):
        work = work_cost(profile, "train", batch, size.macs, epochs * samples)
        if distill:  # the teacher sees each sample once
            work += work_cost(profile, "forward-int8" if int8 else "forward", batch, card.sizes[0].macs, samples)
        config = Config(epochs=epochs, batch=batch, prune=size.prune, int8=int8, distill=distill)
        options.append(Option(config, work, wire_bytes(size, int8)))
    return sorted(options, key=lambda option: (-utility(option.config), option.work.energy_j, option.up_bytes))


def choose(options: Iterable[Option], radio: Radio, down_bytes: int, limits: Limits) -> Plan | None:
    """Return the first option within the limits. `table` puts the most useful first, and the cheaper of equals."""
    for option in options:
        energy_j = option.work.energy_j + radio.energy_j(down_bytes, option.up_bytes)
        latency_s = radio.latency_s(down_bytes, option.up_bytes)
        in_time = option.work.time_s + latency_s <= limits.time_s
        if energy_j <= limits.energy_j and in_time and option.config.epochs <= (limits.epochs or math.inf):
            return Plan(option, energy_j, latency_s)
    return None
