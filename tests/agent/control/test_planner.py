import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunfed.config.cost_table import CostRow, Profile, StartupCosts, load_profile
from sunfed.config.methods import Recipe
from sunfed.config.radio import Radio
from sunfed.protocol.jobs import Cost, DataSummary
from sunfed.protocol.model_card import ModelCard, Size, TrainConfig
from sunfed_agent.control.costs import Startup
from sunfed_agent.control.planner import Limits, Planner, Situation, table, utility
from sunfed_agent.node.work.table import WORK

WHOLE, PRUNED = Size(prune=0, macs=2 * 10**9, values=10**6), Size(prune=0.3, macs=10**9, values=500_000)
CARD = ModelCard(task="folder", architecture="any", features=512, sizes=(WHOLE, PRUNED))
# Release 0.2.0's cards list such sizes.
FROZEN = Size(prune=0, frozen=3, macs=2 * 10**9, frozen_macs=15 * 10**8, values=700_000)
PRETRAINED = CARD.changed(pretrained=True, taps=True, sizes=(WHOLE, FROZEN))
RADIO, FREE_RADIO = Radio(1e6, 2.0, 1.0), Radio(1e12, 0.0, 0.0)
STOCK = DataSummary(samples=5000, held_out=500, classes=("a", "b"), releasable=5000)
ORIN = load_profile("orin-nano")
STAGED = Recipe(course="staged")


def flat_profile():
    """10 W; a GMAC takes 3 ms to train, 1 ms forward and half of that in INT8."""
    seconds = {"train": 0.003, "forward": 0.001, "forward-int8": 0.0005}
    rows = (CostRow(work=work, batch=1, sample_s=0, gmac_s=gmac_s, extra_w=10) for work, gmac_s in seconds.items())
    return Profile(version=1, board="test", source="assumed", rows=tuple(rows), startup=StartupCosts(engine_s=0))


def test_a_configuration_costs_what_was_worked_out_by_hand():
    costs = {option.config: option for option in table(CARD, Recipe(), flat_profile(), 1000)}
    option = costs[TrainConfig(epochs=2, batch=32, prune=0.3, int8=True, distill=True)]
    # 2 epochs x 1000 samples x 1 GMAC x 3 ms, and a teacher's 1000 x 2 GMAC x 0.5 ms.
    assert (option.work.time_s, option.work.energy_j, option.up_bytes) == pytest.approx((7, 70, 500_000))
    assert len(costs) == 4 * 3 * 2 * 2 * 2


@pytest.mark.parametrize(
    ("margin_j", "expected"),
    [
        (1000, TrainConfig(epochs=4, batch=64, int8=True)),  # 240 J
        (150, TrainConfig(epochs=4, batch=64, prune=0.3, int8=True, distill=True)),  # 130 J
        (35, TrainConfig(epochs=1, batch=64, prune=0.3, int8=True)),  # 30 J
        (29, None),
    ],
)
def test_equation_4_picks_the_most_useful_configuration_that_fits(margin_j, expected):
    planner = Planner(CARD, Recipe(), flat_profile(), DataSummary(samples=1000))
    plan = planner.train(Situation(FREE_RADIO, 0, Limits(margin_j)))
    assert (plan and plan.option.config) == expected


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    work=st.sampled_from(["train", "statistics", "head", "check"]),
    recipe=st.sampled_from([Recipe(), STAGED]),
    limits=st.builds(
        Limits, st.floats(0, 3000), st.floats(0, 600), st.none() | st.integers(1, 4), st.integers(0, 10**7)
    ),
    down_bytes=st.integers(0, 4 * 10**6),
)
def test_a_plan_never_costs_more_than_its_margin(work, recipe, limits, down_bytes):
    card = CARD if work == "train" else PRETRAINED
    plan = WORK[work].plan(Planner(card, recipe, ORIN, STOCK), Situation(RADIO, down_bytes, limits), cached=False)
    options = table(card, recipe, ORIN, STOCK.samples) if work == "train" else []

    def fits(option):
        radio_j = (8 * down_bytes + 2 * (8 * option.up_bytes + 512)) / 1e6
        radio_s = (8 * (down_bytes + option.up_bytes) + 512) / 1e6
        return (
            option.work.energy_j + radio_j <= limits.energy_j + 1e-9
            and option.work.time_s + radio_s <= limits.time_s + 1e-9
            and down_bytes + option.up_bytes <= limits.traffic_bytes
            and (not option.config or option.config.epochs <= (limits.epochs or math.inf))
        )

    assert fits(plan.option) if plan else not any(map(fits, options))
    if plan and options and recipe.course == "fedavg":
        assert utility(plan.option.config) == max(utility(option.config) for option in options if fits(option))


def test_dear_exchanges_buy_longer_training():
    planner = Planner(CARD, STAGED, ORIN, STOCK)
    cheap, dear = (planner.train(Situation(RADIO, 0, Limits(1e6, traffic_bytes=left))) for left in (1e15, 1e7))
    assert cheap.option.work.energy_j < dear.option.work.energy_j and dear.option.config.epochs == 4


def test_a_node_that_cannot_finish_an_epoch_trains_on_part_of_one_but_not_under_the_papers_recipe():
    epoch_s = min(option.work.time_s for option in table(CARD, Recipe(), ORIN, STOCK.samples))
    situation = Situation(FREE_RADIO, 0, Limits(1e6, time_s=epoch_s / 3))
    option = Planner(CARD, STAGED, ORIN, STOCK).train(situation).option
    assert 64 <= option.samples == math.ceil(option.config.data_share * STOCK.samples) <= STOCK.samples / 4
    assert not Planner(CARD, Recipe(), ORIN, STOCK).train(situation)


def test_every_node_fine_tunes_alike_and_sends_one_bit_for_each_weight_that_trains():
    planner = Planner(PRETRAINED, STAGED, ORIN, STOCK)
    for share in (0.25, 1):
        option = planner.train(Situation(RADIO, 0, Limits(1e6, traffic_bytes=1e8), share)).option
        assert option.config == TrainConfig(epochs=1, batch=32, int8=True)
        assert (option.samples, option.up_bytes) == (160, share * WHOLE.values / 8)


def test_a_share_of_the_weights_fits_an_allowance_that_all_of_them_do_not():
    planner, limits = Planner(PRETRAINED, STAGED, ORIN, STOCK), Limits(1e6, traffic_bytes=WHOLE.values / 16)
    assert planner.train(Situation(RADIO, 0, limits, share=0.25))
    assert not planner.train(Situation(RADIO, 0, limits))


def test_scarce_bytes_buy_a_smaller_update_though_the_larger_one_fits():
    planner, startup = Planner(CARD, STAGED, ORIN, STOCK), Startup(model=Cost(energy_j=1e5, time_s=0))
    plenty, scarce = (
        planner.train(Situation(FREE_RADIO, 0, Limits(1e6, traffic_bytes=left), startup=startup))
        for left in (1e9, 1.1e6)
    )
    assert (plenty.option.up_bytes, scarce.option.up_bytes) == (WHOLE.values, PRUNED.values)


def test_only_the_dimensions_that_a_model_supports_are_offered():
    assert {option.config.prune for option in table(PRETRAINED, STAGED, ORIN, 1000)} == {0}


def test_a_node_that_can_afford_a_tenth_of_its_data_plans_that_tenth():
    planner = Planner(PRETRAINED, STAGED, flat_profile(), STOCK)
    plan = WORK["statistics"].plan(planner, Situation(FREE_RADIO, 0, Limits(planner.pass_j / 11)), cached=False)
    assert 490 <= plan.option.samples <= 500
