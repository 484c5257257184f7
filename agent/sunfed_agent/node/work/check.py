"""Validating a candidate beside the adopted model."""

from sunfed.config import thresholds
from sunfed.protocol.model_card import ModelCard, Slot
from sunfed_agent.control.planner import Plan, Planner, Situation
from sunfed_agent.node.work.base import WorkKind


def slots(card: ModelCard) -> set[Slot] | None:
    return {"candidate", "backbone"} if card.split_head else {"candidate"}


def plan(planner: Planner, situation: Situation, cached: bool) -> Plan | None:
    summary = planner.summary
    passes = summary.unseen_held_out if cached else 2 * summary.held_out
    return planner.forward(passes, thresholds.MIN_CLASS_SAMPLES, 1000 + 100 * len(summary.classes), situation)


KIND = WorkKind(slots, plan, metered_as="forward", is_long=False)
