"""One forward pass over the samples that no statistics cover yet."""

from sunfed.config import thresholds
from sunfed.protocol.model_card import ModelCard, Slot
from sunfed_agent.control.planner import Plan, Planner, Situation
from sunfed_agent.node.work.base import WorkKind


def slots(card: ModelCard) -> set[Slot] | None:
    return {"backbone"} if card.split_head else None


def plan(planner: Planner, situation: Situation, cached: bool) -> Plan | None:
    summary, width = planner.summary, planner.card.features
    # Statistics weigh the same however few samples they add, so a trickle waits.
    least = max(thresholds.MIN_UPLOAD_SAMPLES, summary.samples // 20)
    up_bytes = width * (2 * thresholds.sketch_rank(summary.samples, width) + 4 * len(summary.classes) + 8)
    return planner.forward(summary.unseen if cached else summary.releasable, least, up_bytes, situation)


KIND = WorkKind(slots, plan, metered_as="forward", is_long=True)
