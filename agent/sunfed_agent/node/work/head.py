"""One gradient of the head's hidden layer, over cached features."""

from sunfed.config import thresholds
from sunfed.protocol.model_card import ModelCard, Slot
from sunfed_agent.control.costs import work_cost
from sunfed_agent.control.planner import Option, Plan, Planner, Situation, fit, wire_bytes
from sunfed_agent.node.work.base import WorkKind


def slots(card: ModelCard) -> set[Slot] | None:
    return {"backbone", "head"} if card.split_head else None


def plan(planner: Planner, situation: Situation, cached: bool) -> Plan | None:
    samples = min(planner.summary.samples, thresholds.HEAD_SAMPLES)
    values = thresholds.HEAD_WIDTH * planner.card.features
    cost = work_cost(planner.profile, "forward", 64, 3 * values, samples)
    return fit(Option(cost, wire_bytes(values, planner.precision), samples, needs="process"), situation)


KIND = WorkKind(slots, plan, metered_as=None, is_long=False, is_paced=True)
