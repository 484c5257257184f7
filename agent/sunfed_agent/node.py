"""A node as a pure state machine: an event, the time and a reading go in, and actions come out.

A turn runs from an offer to its end. The node offers when its window opens; if invited, it checks its margin again,
fetches the models, plans, works and announces its update until a receipt comes. `_advance` looks only at the state,
never at the event, so the same code starts a step and resumes it after a power cut.
"""

import math
from typing import Any

from sunfed.history import Slept, Turn
from sunfed.jobs import Applied, Apply, Deployed, Failed, Stock, Survey, Train, Worked
from sunfed.machine import (
    Action,
    Connected,
    Damaged,
    Done,
    Event,
    Fetch,
    Fetched,
    Log,
    Misread,
    Received,
    Save,
    Send,
    Stop,
    Suspend,
    Timed,
)
from sunfed.messages import (
    COORDINATOR,
    LATEST_S,
    Decline,
    Hello,
    Invitation,
    Message,
    Pass,
    Receipt,
    Standby,
    Terms,
    Update,
)
from sunfed.records import Record
from sunfed.setbacks import Setbacks
from sunfed.units import HOUR_S
from sunfed_agent import errands
from sunfed_agent.control import window
from sunfed_agent.control.allowance import CONNECTION_BYTES
from sunfed_agent.control.budget import SAMPLE_S
from sunfed_agent.control.planner import Plan
from sunfed_agent.means import Means, NodeSetup
from sunfed_agent.offering import Offering
from sunfed_agent.power.sensor import Reading
from sunfed_agent.state import Duty, NodeState
from sunfed_agent.working import Ended, Working

FIRST_RETRY_S, LAST_RETRY_S = 5.0, 600.0
STANDING_S = 1800.0  # between repeats of an offer that the coordinator has heard
WORKING_SAMPLE_S = 120.0


class Node(Timed):
    def __init__(self, setup: NodeSetup, saved: dict[str, Any]) -> None:
        super().__init__()
        self.setup = setup
        self.means = Means(setup, saved, lambda action: self._out.append(action))
        self.state = NodeState.model_validate(saved.get("state", {}))
        self.deployed = Deployed.model_validate(saved["deployed"]) if "deployed" in saved else None
        self.working = Working(self.means)
        self._offering = Offering(self.means, setup.serves)
        self._retry_at_s, self._retry_s = -math.inf, FIRST_RETRY_S
        self._awake_at_s = -math.inf

    def blobs_in_use(self) -> set[str]:
        digests = self.state.blobs() | self.means.knowledge.stock.blobs()
        return digests.union(self.deployed.parts if self.deployed else ())

    def serves(self, digest: str) -> bool:
        """Only an announced update ever leaves."""
        update = self.state.duty and self.state.duty.update
        return bool(update and update.blob.digest == digest)

    def carried(self, size_bytes: int, now_s: float) -> list[Action]:
        actions = self.means.allowance.add(size_bytes, now_s)
        if actions and self.state.duty and self.means.allowance.spare_bytes(now_s) < 0:
            self._wake_s = now_s
        return actions

    def handle(self, event: Event, now_s: float, reading: Reading) -> list[Action]:
        self._begin(now_s, wake_s=(now_s // SAMPLE_S + 1) * SAMPLE_S)
        duty, working = self.state.duty, self.working
        self.means.observe(reading, now_s, working.work_w)
        if not working.job and now_s >= self._awake_at_s:
            working.meter.idle(reading.board_j, now_s)
        match event:
            case Received(_, message):
                self._hear(message)
            case Fetched(_, blob) if duty:
                duty = duty.changed(missing=tuple(other for other in duty.missing if other != blob))
                self._shelve(duty, errands.arrived(duty))
            case Done(result):
                self._collect(result, working.end())
            case Connected():
                self._out += self.means.allowance.add(CONNECTION_BYTES, now_s)
                self._ask_at_once()
            case Damaged(holder, digest) if duty and (self.serves(digest) or holder == COORDINATOR):
                what = "the coordinator's copy of the model" if holder == COORDINATOR else "its update"
                self._decline(duty, f"{what} is damaged or gone")
            case Misread(_, problem):
                self._offering.silence = f"the coordinator's messages cannot be read: {problem}"
        self._advance()
        return self._out

    # Events

    def _hear(self, message: Message) -> None:
        duty, terms, offering = self.state.duty, self.means.knowledge.terms, self._offering
        free, offering.unanswered = not (duty or self.working.job), 0
        match message:
            case Standby() if offering.hear(message):
                self._retry_at_s = self._now_s + STANDING_S
            case Pass() if offer := offering.hear(message):
                turn = Turn(round=message.round, margin_j=offer.margin_j, reason=offer.reason or "not invited")
                self._end_turn(turn, could_work=offer.cost_j is not None)
            case Invitation() if free and terms and message.turn == self.state.turn:
                self._consider(message, terms)
            case Invitation() if message.work and message.turn != self.state.turn:
                self._send(Decline(round=message.round, reason="the offer has lapsed"))
                if offering.offer:  # a late copy of the lapsed one may have displaced it
                    self._ask_at_once()
            case Receipt() if duty and duty.invitation.work and message.round == duty.invitation.round:
                if duty.update or message.refusal:
                    self._end_duty(duty, message.refusal and f"refused: {message.refusal}")
            case Hello():
                self._ask_at_once()
            case Terms():
                offering.introduced = False  # a coordinator that has lost its store sends the terms too
                self.means.note_setbacks(Setbacks())  # they come whenever the trial's settings change
                if message != terms and free:
                    self.means.learn(terms=message, surveyed_s=None)
                    self._offer_again()

    def _consider(self, invitation: Invitation, terms: Terms) -> None:
        models = {held.model: held.blob for held in self.state.held.values()}
        duty = Duty(
            invitation=invitation,
            deadline_s=self._now_s + invitation.remaining_s,
            margin_j=self.means.margin().energy_j,
            missing=errands.missing(invitation, models),
            models=models,
        )
        down_bytes = sum(blob.size_bytes for blob in duty.missing)
        if invitation.work:
            reason = self.means.choose(self.state.turn, down_bytes, duty).reason
        else:  # inference is the node's own job, so it does not wait for a margin
            reason = "the allowance is spent" * (down_bytes > self.means.spare_bytes())
        if reason := errands.flaw(invitation, terms, models) or reason:
            self._decline(duty, reason)
        else:
            self._offering.offer = None
            self._shelve(duty, {})

    def _collect(self, result: Record, ended: Ended) -> None:
        job, duty, means = ended.job, self.state.duty, self.means
        if isinstance(result, Failed) and result.cause == "blob":  # start again from whole models
            self._set(held={}, residuals={})
            means.learn(surveyed_s=None)
        match result:
            case Stock():
                if means.knowledge.problem:
                    self._offer_again()
                self._note_stock(result, surveyed_s=self._now_s, problem="")
            case Failed() if isinstance(job, Survey):
                stock = means.knowledge.stock.changed(samples=0, backlog=0, releasable=0)
                self._note_stock(stock, surveyed_s=self._now_s, problem=result.reason)
            case Failed() if duty:
                if isinstance(job, Train) and result.cause == "other":  # most often the kernel, for lack of memory
                    means.learn(crashed_batch=job.config.batch, crashed_s=self._now_s)
                if duty.invitation.work:
                    means.note_setbacks(means.setbacks.after_failure(duty.invitation.work, result.reason, self._now_s))
                if result.cause == "input":  # its data may have gone, which a survey will tell
                    means.doubt_stock()
                self._decline(duty, result.reason)
            case Applied() if duty and isinstance(job, Apply):
                self._shelve(duty, {job.model: result.weights.digest})
            case Worked() if duty and ended.plan:
                self._finish(duty, ended.plan, result, ended)

    def _finish(self, duty: Duty, plan: Plan, result: Worked, ended: Ended) -> None:
        work, spent = duty.invitation.work, ended.turn(duty, plan, result.samples)
        if result.stock and result.stock != self.means.knowledge.stock:
            self._note_stock(result.stock, **({"gathered_s": self._now_s} if work == "statistics" else {}))
        if ended.metered and ended.whole and work != "head":
            self.means.correct("train" if work == "train" else "forward", plan.option.work, ended.metered)
        duty = duty.changed(spent=spent)
        if not result.update:
            return self._decline(duty, spent.reason or "too few samples are ready to leave the node")
        if work and work in self.means.setbacks.by_work:
            self.means.note_setbacks(self.means.setbacks.after_success(work))
        update = Update(
            round=duty.invitation.round,
            blob=result.update,
            samples=result.samples,
            config=spent.config,
            energy_j=spent.energy_j,
        )
        residuals = self.state.residuals | ({work: result.residual.digest} if work and result.residual else {})
        self._set(duty=duty.changed(update=update), residuals=residuals)
        self._ask_at_once(min(LAST_RETRY_S, FIRST_RETRY_S + 2 * plan.latency_s))

    # Steps

    def _advance(self) -> None:
        if self.working.job:
            return self._supervise()
        if self._now_s >= self._awake_at_s and (nap := self.means.budget.nap(self.means.reading, self._now_s)):
            self._awake_at_s = self._now_s + nap.duration_s
            self.working.meter.mark(None, self._now_s)  # sleep must not pass for the idle load
            self._out += [Log(Slept(duration_s=nap.duration_s, reason=nap.reason)), Suspend(*nap)]
            self._due(self._awake_at_s)
            return
        if duty := self.state.duty:
            self._serve(duty)
        if not self.state.duty and not self.working.job:
            self._await_window()

    def _supervise(self) -> None:
        duty, plan = self.state.duty, self.working.plan
        if not plan or self.working.stopped_for:
            return
        reason = self.working.shortage(plan) if duty else "the round is over"
        # A board slower than its table sends what it has, rather than miss every deadline.
        if duty and duty.config and self._due(duty.deadline_s - 2 * plan.latency_s - duty.invitation.remaining_s / 50):
            reason = reason or "the deadline was near"
        if reason:
            self.working.stopped_for = reason
            self._out.append(Stop())
        self._due(self._now_s + WORKING_SAMPLE_S)

    def _serve(self, duty: Duty) -> None:
        if (duty.missing or duty.update) and self.means.spare_bytes() < 0:
            self._decline(duty, "the month's data allowance ran out")
        elif duty.update:
            if self._due(duty.deadline_s + LATEST_S):
                self._end_duty(duty, "the coordinator never took the update")
            elif self._is_time_to_repeat():
                self._send(duty.update)
        elif self._due(duty.deadline_s):
            self._decline(duty, "the round's deadline passed")
        elif duty.missing:
            self._out.append(Fetch(COORDINATOR, duty.missing))
        elif patching := errands.patching(duty):
            self._out.append(self.working.start(patching))
        elif duty.invitation.work:
            self._work(duty)
        else:
            self._end_duty(duty, "")

    def _work(self, duty: Duty) -> None:
        knowledge, resumed = self.means.knowledge, duty.config is not None
        _, plan, reason = self.means.choose(self.state.turn, 0, duty)
        if plan and knowledge.terms:
            duty = duty.changed(config=plan.option.config)
            self._set(duty=duty)
            job = errands.job(self.setup.name, knowledge.terms, knowledge, self.state, duty, plan.option)
            self._out.append(self.working.start(job, plan, resumed))
            self._supervise()
        elif not resumed:  # training that was cut off waits for energy, since part of it is paid for
            self._decline(duty, reason)

    def _await_window(self) -> None:
        offering = self._offering
        opening_s = offering.opening_s(self.state.earliest_s)
        if not self._due(opening_s):
            return
        if self._due(opening_s + window.OPEN_S):
            self._end_turn(offering.lapsed(), could_work=True)
            return self._await_window()
        if (not offering.offer or self.means.knowledge.problem) and self.means.survey_is_due():
            return self._out.append(self.working.start(errands.survey(self.means.knowledge)))
        if offering.is_outdated(self.state, self.deployed):
            self._ask_at_once()
        if self._is_time_to_repeat():
            self._send(offering.make(self.state, self.deployed))

    # Endings

    def _decline(self, duty: Duty, reason: str) -> None:
        if duty.invitation.work:
            self._send(Decline(round=duty.invitation.round, reason=reason[:1000]))
        self._end_duty(duty, reason)

    def _end_duty(self, duty: Duty, reason: str) -> None:
        offering, invitation = self._offering, duty.invitation
        self._out.append(Fetch(COORDINATOR, ()))
        if invitation.work:
            if offering.opened_s is None:  # it has rebooted since, and must not miss the next window for that
                offering.opened_s = duty.deadline_s - invitation.remaining_s
            turn = duty.spent or Turn(round=invitation.round, margin_j=duty.margin_j, energy_j=self.working.spent_j())
            self._end_turn(turn.changed(reason=reason or turn.reason), could_work=duty.update is not None)
        else:
            # A delivery leaves the turn open. The next offer asks for none, or a slow link would do nothing else.
            offering.serving_at_s = max(offering.serving_at_s, self._now_s + (HOUR_S if reason else FIRST_RETRY_S))
            self._set(duty=None)
            self._offer_again()

    def _end_turn(self, turn: Turn, could_work: bool) -> None:
        opened_s = self._offering.opening_s(self.state.earliest_s)
        earliest_s = self.means.budget.earliest_next_s(opened_s, self._now_s, could_work)
        self._out.append(Log(turn))
        self._set(turn=self.state.turn + 1, earliest_s=earliest_s, duty=None)
        self._offering.close()
        self._ask_at_once()

    # Helpers

    def _shelve(self, duty: Duty, models: dict[str, str]) -> None:
        """Keep each model as soon as it is ready, so that a duty that ends early wastes no download."""
        duty, terms = duty.changed(models=duty.models | models), self.means.knowledge.terms
        ready = errands.shelf(duty)
        self._set(duty=duty, held=self.state.held | ready)
        if terms and (deployed := errands.deployable(terms, duty, ready)) and deployed != self.deployed:
            self.deployed = deployed
            self._out.append(Save("deployed", deployed))

    def _is_time_to_repeat(self) -> bool:
        if due := self._due(self._retry_at_s):
            self._retry_at_s, self._retry_s = self._now_s + self._retry_s, min(2 * self._retry_s, LAST_RETRY_S)
            self._due(self._retry_at_s)
        return due

    def _ask_at_once(self, again_s: float = FIRST_RETRY_S) -> None:
        self._retry_at_s, self._retry_s = -math.inf, again_s

    def _offer_again(self) -> None:
        self._offering.offer = None
        self._ask_at_once()

    def _send(self, message: Message) -> None:
        self._out.append(Send(COORDINATOR, message))

    def _set(self, **fields: Any) -> None:
        self.state = self.state.changed(**fields)
        self._out.append(Save("state", self.state))

    def _note_stock(self, stock: Stock, **fields: Any) -> None:
        self._offering.introduced &= stock.classes == self.means.knowledge.stock.classes
        self.means.learn(stock=stock, **fields)
