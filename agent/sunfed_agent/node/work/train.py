"""Training a whole model, or a backbone under a fixed head."""

from sunfed.protocol.model_card import ModelCard, Slot
from sunfed_agent.control.planner import Plan, Planner, Situation
from sunfed_agent.node.work.base import WorkKind


def slots(card: ModelCard) -> set[Slot] | None:
    return {"trained", "head"} if card.split_head else {"trained"}


def plan(planner: Planner, situation: Situation, cached: bool) -> Plan | None:
    return planner.train(situation)


KIND = WorkKind(slots, plan, metered_as="train", is_long=True, is_paced=True)
