"""Bugs that the simulation must catch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from sunfed.protocol.messages import Promise
from sunfed_agent.node.running_job import RunningJob
from sunfed_agent.node.state import NodeState
from sunfed_coordinator.courses.staged import StagedCourse
from sunfed_coordinator.rounds import stall
from sunfed_coordinator.state.fleet import Participation


class Bug(NamedTuple):
    plant: Callable
    caught_by: str


def _held_models_alone(self):
    return {held.blob for held in self.held.values()} | {*self.residuals.values()}


BUGS = {
    "a repeated update is stored again": Bug(
        partial(patch.object, Participation, "answered", property(lambda _: False)), "stored twice"
    ),
    "promises leave before the commit": Bug(partial(patch.object, Promise, "is_promise", False), "on disk|was swept"),
    "a turn's blobs are swept": Bug(partial(patch.object, NodeState, "blobs", _held_models_alone), "was swept"),
    "running work is not supervised": Bug(
        partial(patch.object, RunningJob, "shortage", lambda *_: ""), "below its floor"
    ),
    "unused data wakes nothing": Bug(partial(patch.object, StagedCourse, "unused", lambda *_: []), "data is unused"),
    "a stall is not reported": Bug(partial(patch.object, stall, "reason", lambda *_: ""), "no progress in 74 h"),
}
