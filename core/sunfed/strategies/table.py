"""The strategy of each course."""

from sunfed.config.methods import Recipe
from sunfed.protocol.jobs import ModelCard
from sunfed.strategies.base import Strategy
from sunfed.strategies.momentum import FineTuning, FromScratch

STRATEGIES: dict[str, type[Strategy]] = {"fedavg": Strategy, "scratch": FromScratch, "pretrained": FineTuning}


def strategy_for(card: ModelCard, recipe: Recipe, **server_settings: float) -> Strategy:
    return STRATEGIES[card.course(recipe)](**server_settings)
