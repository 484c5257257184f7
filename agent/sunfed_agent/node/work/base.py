"""What the node must know of a kind of work."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from sunfed.protocol.model_card import ModelCard, Slot
from sunfed_agent.control.planner import Plan, Planner, Situation


class WorkKind(NamedTuple):
    slots: Callable[[ModelCard], set[Slot] | None]  # the models that it needs; None if this card has no such work
    # The flag says that the round is for the generation whose features the node has been collecting.
    plan: Callable[[Planner, Situation, bool], Plan | None]
    metered_as: Literal["train", "forward"] | None  # the rows of the cost table that its meter readings correct
    is_long: bool  # long work is cut to the deadline. Short work is taken late too
    is_paced: bool = False  # it comes back step after step, so the staged course gives it only part of the allowance
