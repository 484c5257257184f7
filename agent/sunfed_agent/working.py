"""A node's running job: its plan, what the meter shows for it, and whether it must stop."""

from typing import NamedTuple

from sunfed.history import Turn
from sunfed.jobs import Cost
from sunfed.machine import Run
from sunfed.records import Record
from sunfed_agent.control.metering import JobMeter
from sunfed_agent.control.planner import Plan
from sunfed_agent.means import Means
from sunfed_agent.state import Duty


class Ended(NamedTuple):
    job: Record | None
    plan: Plan | None
    metered: Cost | None
    unspent_j: float
    stopped_for: str
    whole: bool  # it did all of its plan in one go, so the meter can be set against the table

    def turn(self, duty: Duty, plan: Plan, samples: int) -> Turn:
        return Turn(
            round=duty.invitation.round,
            margin_j=duty.margin_j,
            work=duty.invitation.work,
            config=plan.option.config,
            samples=samples,
            energy_j=plan.energy_j - self.unspent_j,
            planned_j=plan.option.work.energy_j - self.unspent_j,
            metered_j=self.metered.energy_j if self.metered else None,
            reason=self.stopped_for and f"stopped early: {self.stopped_for}",
        )


class Working:
    def __init__(self, means: Means) -> None:
        self._means = means
        self.meter = JobMeter()
        self.job: Record | None = None
        self.plan: Plan | None = None  # None for the errands that cost next to nothing
        self.work_w = 0.0  # the planned draw
        self.stopped_for = ""
        self._started_s, self._resumed = 0.0, False

    def start(self, job: Record, plan: Plan | None = None, resumed: bool = False) -> Run:
        cost, means = plan.option.work if plan else None, self._means
        self.job, self.plan, self._started_s, self._resumed = job, plan, means.now_s, resumed
        self.work_w = cost.energy_j / cost.time_s if cost and cost.time_s else 0.0
        self.meter.mark(means.reading.board_j, means.now_s)
        return Run(job, cost)

    def spent_j(self) -> float:
        """So far, going by the plan."""
        if not self.plan:
            return 0.0
        return min(self.plan.option.work.energy_j, self.work_w * (self._means.now_s - self._started_s))

    def shortage(self, plan: Plan) -> str:
        """Say why the budget allows no more, if that is so."""
        means = self._means
        metered = self.meter.since_mark(means.reading.board_j, means.now_s)
        overspent_j = max(0.0, metered.energy_j - plan.option.work.energy_j) if metered else 0.0
        return means.budget.stop_reason(means.reading, means.now_s, overspent_j)

    def end(self) -> Ended:
        board_j, now_s, plan, stopped_for = self._means.reading.board_j, self._means.now_s, self.plan, self.stopped_for
        unspent_j = plan.option.work.energy_j - self.spent_j() if plan and stopped_for else 0.0
        metered = self.meter.since_mark(board_j, now_s)
        ended = Ended(self.job, plan, metered, unspent_j, stopped_for, whole=not (stopped_for or self._resumed))
        self.meter.mark(board_j, now_s)
        self.job, self.plan, self.stopped_for, self.work_w = None, None, "", 0.0
        return ended
