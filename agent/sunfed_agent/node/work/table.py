"""The kinds of work that this node knows. Its offers list them, so it is invited to no other."""

from sunfed.protocol.model_card import Work
from sunfed_agent.node.work import check, head, statistics, train
from sunfed_agent.node.work.base import WorkKind

WORK: dict[Work, WorkKind] = {
    "statistics": statistics.KIND,
    "check": check.KIND,
    "head": head.KIND,
    "train": train.KIND,
}
