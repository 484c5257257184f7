"""A node as a pure state machine: an event, the time and a reading go in, and actions come out.

A turn runs from an offer to its end. The node offers when its window opens; if invited, it checks its margin again,
fetches the models, plans, works and announces its update until a receipt comes. `_advance` looks only at the state,
never at the event, so the same code starts a step and resumes it after a power cut.
"""

import math
from collections.abc import Callable
from typing import Any

from sunfed.history import Hour, Slept, Turn
from sunfed.jobs import Applied, Apply, Cost, Deployed, Failed, Stock, Survey, Worked
from sunfed.machine import (
    Action,
    Connected,
    Done,
    Event,
    Fetch,
    Fetched,
    Log,
    Received,
    Run,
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
    Offer,
    Pass,
    Receipt,
    Standby,
    Terms,
    Update,
)
from sunfed.records import Record
from sunfed.units import HOUR_S
from sunfed_agent import errands
from sunfed_agent.control import window
from sunfed_agent.control.budget import SAMPLE_S
from sunfed_agent.control.metering import JobMeter
from sunfed_agent.control.planner import Plan
from sunfed_agent.control.weather import KEPT_HOURS, Tally
from sunfed_agent.means import Means, NodeSetup
from sunfed_agent.power.sensor import Reading
from sunfed_agent.state import Duty, NodeState

SURVEY_S = 3 * HOUR_S
FIRST_RETRY_S, LAST_RETRY_S = 5.0, 600.0
STANDING_S = 1800.0  # between repeats of an offer that the coordinator has heard
WORKING_SAMPLE_S = 120.0


class Node(Timed):
    def __init__(self, setup: NodeSetup, saved: dict[str, Any]) -> None:
        super().__init__()
        self.setup = setup
        self.means = Means(setup, saved)
        self.state = NodeState.model_validate(saved.get("state", {}))
        self.deployed = Deployed.model_validate(saved["deployed"]) if "deployed" in saved else None
        self.work_w = 0.0  # the planned draw of the running job
        self._opening_s: float | None = None
        self._offer: Offer | None = None
        self._standby: Standby | None = None
        self._introduced = False
        self._retry_at_s, self._retry_s = -math.inf, FIRST_RETRY_S
        self._serving_at_s = self._awake_at_s = self._review_at_s = -math.inf
        self._job: Record | None = None
        self._plan: Plan | None = None
        self._started_s = 0.0
        self._stopped_for = ""
        self._meter = JobMeter()

    def blobs_in_use(self) -> set[str]:
        state, duty = self.state, self.state.duty
        digests = {held.blob for held in state.held.values()} | self.means.knowledge.stock.blobs()
        digests |= {*state.residuals.values(), *(self.deployed.parts if self.deployed else ())}
        if duty:
            digests |= {blob.digest for route in duty.invitation.routes.values() for blob in route.blobs}
            digests |= {*duty.models.values(), *([duty.update.blob.digest] if duty.update else [])}
        return digests

    def serves(self, digest: str) -> bool:
        """Only an announced update ever leaves."""
        update = self.state.duty and self.state.duty.update
        return bool(update and update.blob.digest == digest)

    def carried(self, size_bytes: int, now_s: float) -> list[Action]:
        if not (traffic := self.means.allowance.add(size_bytes, now_s)):
            return []
        if self.state.duty and self.means.allowance.spare_bytes(now_s) < 0:
            self._wake_s = now_s
        return [Save("traffic", traffic)]

    def handle(self, event: Event, now_s: float, reading: Reading) -> list[Action]:
        self._begin(now_s, wake_s=(now_s // SAMPLE_S + 1) * SAMPLE_S)
        self.means.reading, self.means.now_s = reading, now_s
        if completed := self.means.budget.observe(reading, now_s, self.work_w):
            self._record(completed)
        if not self._job:
            self._meter.idle(reading.board_j, now_s)
        match event:
            case Received(_, message):
                self._hear(message)
            case Fetched(_, blob) if duty := self.state.duty:
                duty = duty.changed(missing=tuple(other for other in duty.missing if other != blob))
                self._shelve(duty, errands.arrived(duty))
            case Done(result):
                self._collect(result)
            case Connected():
                self._meter.mark(None, now_s)  # it may have been asleep
                self._ask_at_once()
        self._advance()
        return self._out

    def _record(self, completed: list[Tally]) -> None:
        self._out += [Save(f"hour/{tally.hour % KEPT_HOURS}", tally) for tally in completed]
        last, reading = completed[-1], self.means.reading
        hour = Hour(
            stored_j=reading.stored_j,
            capacity_j=reading.capacity_j,
            threshold_j=self.means.margin().threshold_j,
            solar_w=last.solar_j / last.seen_s,
            load_w=last.load_j / last.seen_s,
        )
        self._out.append(Log(hour))

    # Events

    def _hear(self, message: Message) -> None:
        duty, offer, terms = self.state.duty, self._offer, self.means.knowledge.terms
        match message:
            case Hello():
                self._ask_at_once()
            case Terms():
                self._introduced = False  # a coordinator that has lost its store sends the terms too
                if message != terms and not duty and not self._job:
                    self._learn(terms=message, surveyed_s=None)
                    self._offer = None
                    self._ask_at_once()
            case Standby() if offer and message.turn == offer.turn:
                self._introduced |= offer.classes is not None
                self._standby, self._retry_at_s = message, self._now_s + STANDING_S
            case Pass() if offer and message.turn == offer.turn:
                self._introduced |= offer.classes is not None
                turn = Turn(round=message.round, margin_j=offer.margin_j, reason=offer.reason or "not invited")
                self._end_turn(turn, could_work=offer.cost_j is not None)
            case Invitation() if not (duty or self._job) and terms and message.turn == self.state.turn:
                self._consider(message, terms)
            case Invitation() if message.work and message.turn != self.state.turn:
                self._send(Decline(round=message.round, reason="the offer has lapsed"))
            case Receipt() if duty and duty.invitation.work and message.round == duty.invitation.round:
                if duty.update or message.refusal:
                    self._end_duty(duty, message.refusal and f"refused: {message.refusal}")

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
            self._offer = None
            self._shelve(duty, {})

    def _collect(self, result: Record) -> None:
        job, duty, plan, stopped_for = self._job, self.state.duty, self._plan, self._stopped_for
        metered = self._meter.since_mark(self.means.reading.board_j, self._now_s)
        self._meter.mark(self.means.reading.board_j, self._now_s)
        self._job, self._plan, self._stopped_for, self.work_w = None, None, "", 0.0
        if isinstance(result, Failed) and result.cause == "blob":  # start again from whole models
            self._set(held={}, residuals={})
            self._learn(surveyed_s=None)
        match result:
            case Stock():
                self._note_stock(result, surveyed_s=self._now_s, problem="")
            case Failed() if isinstance(job, Survey):
                stock = self.means.knowledge.stock.changed(samples=0, backlog=0, releasable=0)
                self._note_stock(stock, surveyed_s=self._now_s, problem=result.reason)
            case Failed() if duty:
                self._decline(duty, result.reason)
            case Applied() if duty and isinstance(job, Apply):
                self._shelve(duty, {job.model: result.weights.digest})
            case Worked() if duty and plan:
                self._finish(duty, plan, result, metered, stopped_for)

    def _finish(self, duty: Duty, plan: Plan, result: Worked, metered: Cost | None, stopped_for: str) -> None:
        work, option, number = duty.invitation.work, plan.option, duty.invitation.round
        if result.stock and result.stock != self.means.knowledge.stock:
            self._note_stock(result.stock, **({"gathered_s": self._now_s} if work == "statistics" else {}))
        if metered and not stopped_for and work != "head":
            kind, corrections = "train" if work == "train" else "forward", self.means.knowledge.corrections
            self._learn(
                corrections=corrections.changed(**{kind: getattr(corrections, kind).after(option.work, metered)})
            )
        unspent = max(0.0, 1 - (self._now_s - self._started_s) / option.work.time_s) if option.work.time_s else 0.0
        unspent_j = option.work.energy_j * unspent * bool(stopped_for)
        spent = Turn(
            round=number,
            margin_j=duty.margin_j,
            work=work,
            config=option.config,
            samples=result.samples,
            energy_j=plan.energy_j - unspent_j,
            planned_j=option.work.energy_j - unspent_j,
            metered_j=metered.energy_j if metered else None,
            reason=stopped_for and f"stopped early: {stopped_for}",
        )
        duty = duty.changed(spent=spent)
        if not result.update:
            return self._decline(duty, spent.reason or "too few samples are ready to leave the node")
        update = Update(
            round=number, blob=result.update, samples=result.samples, config=option.config, energy_j=spent.energy_j
        )
        residuals = self.state.residuals | ({work: result.residual.digest} if work and result.residual else {})
        self._set(duty=duty.changed(update=update), residuals=residuals)
        self._ask_at_once(FIRST_RETRY_S + 2 * plan.latency_s)

    # Steps

    def _advance(self) -> None:
        if self._job:
            return self._supervise()
        if self._now_s >= self._awake_at_s and (nap := self.means.budget.nap(self.means.reading, self._now_s)):
            self._awake_at_s = self._now_s + nap.duration_s
            self._out += [Log(Slept(duration_s=nap.duration_s, reason=nap.reason)), Suspend(*nap)]
            self._due(self._awake_at_s)
            return
        if duty := self.state.duty:
            self._serve(duty)
        if not self.state.duty and not self._job:
            self._await_window()

    def _supervise(self) -> None:
        duty, plan, reading = self.state.duty, self._plan, self.means.reading
        if not plan or self._stopped_for:
            return
        metered = self._meter.since_mark(reading.board_j, self._now_s)
        overspent_j = max(0.0, metered.energy_j - plan.option.work.energy_j) if metered else 0.0
        reason = self.means.budget.stop_reason(reading, self._now_s, overspent_j) if duty else "the round is over"
        # A board slower than its table sends what it has, rather than miss every deadline.
        if duty and duty.config and self._due(duty.deadline_s - 2 * plan.latency_s - duty.invitation.remaining_s / 50):
            reason = reason or "the deadline was near"
        if reason:
            self._stopped_for = reason
            self._out.append(Stop())
        self._due(self._now_s + WORKING_SAMPLE_S)

    def _serve(self, duty: Duty) -> None:
        if self.means.spare_bytes() < 0 and (duty.missing or duty.update):
            self._decline(duty, "the month's data allowance ran out")
        elif duty.update:
            if self._due(duty.deadline_s + LATEST_S):
                self._end_duty(duty, "the coordinator never took the update")
            else:
                self._repeat(lambda: duty.update)
        elif self._due(duty.deadline_s):
            self._decline(duty, "the round's deadline passed")
        elif duty.missing:
            self._out.append(Fetch(COORDINATOR, duty.missing))
        elif patching := errands.patching(duty):
            self._start(patching)
        elif duty.invitation.work:
            self._work(duty)
        else:
            self._end_duty(duty, "")

    def _work(self, duty: Duty) -> None:
        knowledge = self.means.knowledge
        _, plan, reason = self.means.choose(self.state.turn, 0, duty)
        if plan and knowledge.terms:
            duty = duty.changed(config=plan.option.config)
            self._set(duty=duty)
            self._start(errands.job(self.setup.name, knowledge.terms, knowledge, self.state, duty, plan.option), plan)
            self._supervise()
        elif not duty.config:  # training that was cut off waits for energy, since part of it is paid for
            self._decline(duty, reason)

    def _await_window(self) -> None:
        if self._opening_s is None:
            earliest_s = self.state.earliest_s or -math.inf
            self._opening_s = max(self.means.budget.opening_s(max(self._now_s, earliest_s)), earliest_s)
        if not self._due(self._opening_s):
            return
        if self._due(self._opening_s + window.OPEN_S):
            self._lapse()
            return self._await_window()
        if not self._offer and self._survey_is_due():
            knowledge, terms = self.means.knowledge, self.means.knowledge.terms
            features = terms.card.features if terms and terms.card.has_generations else None
            return self._start(
                Survey(stock=knowledge.stock, held_out=terms.held_out if terms else (), features=features)
            )
        if self._offer and self._standby and self._now_s >= self._review_at_s:
            self._review_at_s = self._now_s + SAMPLE_S / 2
            if _standing(self._offer) != _standing(self._draft()):
                self._ask_at_once()
        self._repeat(self._make_offer)

    def _lapse(self) -> None:
        offer, standby, margin = self._offer, self._standby, self.means.margin()
        if offer and standby:
            unasked = offer.margin_j > 0 and bool(standby.reason) and offer.samples > 0
            reason = standby.reason if unasked else offer.reason or "not invited"
            self._end_turn(Turn(round=None, margin_j=offer.margin_j, unasked=unasked, reason=reason), could_work=True)
        else:
            reason = "the coordinator did not answer" if offer else "it was off or asleep"
            self._end_turn(Turn(round=None, margin_j=margin.energy_j, reason=reason), could_work=True)

    def _survey_is_due(self) -> bool:
        surveyed_s = self.means.knowledge.surveyed_s
        return surveyed_s is None or (self._now_s - surveyed_s >= SURVEY_S and self.means.margin().energy_j > 0)

    def _draft(self) -> Offer:
        serves = self.setup.serves and self._now_s >= self._serving_at_s
        serving = (self.deployed.model if self.deployed else "nothing") if serves else None
        return self.means.offer(self.state, self._opening_s or self._now_s, serving, self._introduced)

    def _make_offer(self) -> Offer:
        self._offer, self._standby, self._review_at_s = self._draft(), None, self._now_s + SAMPLE_S / 2
        return self._offer

    # Endings

    def _decline(self, duty: Duty, reason: str) -> None:
        if duty.invitation.work:
            self._send(Decline(round=duty.invitation.round, reason=reason[:1000]))
        else:
            self._serving_at_s = self._now_s + HOUR_S
        self._end_duty(duty, reason)

    def _end_duty(self, duty: Duty, reason: str) -> None:
        self._out.append(Fetch(COORDINATOR, ()))
        if duty.invitation.work:
            turn = duty.spent or Turn(round=duty.invitation.round, margin_j=duty.margin_j)
            self._end_turn(turn.changed(reason=reason or turn.reason), could_work=duty.update is not None)
        else:  # a delivery leaves the turn open
            self._set(duty=None)
            self._offer = None
            self._ask_at_once()

    def _end_turn(self, turn: Turn, could_work: bool) -> None:
        earliest_s = self.means.budget.earliest_next_s(self._opening_s or self._now_s, self._now_s, could_work)
        self._out.append(Log(turn))
        self._set(turn=self.state.turn + 1, earliest_s=earliest_s, duty=None)
        self._opening_s = self._offer = self._standby = None
        self._ask_at_once()

    # Helpers

    def _shelve(self, duty: Duty, models: dict[str, str]) -> None:
        """Keep each model as soon as it is ready, so that a duty that ends early wastes no download."""
        duty = duty.changed(models=duty.models | models)
        ready, routes, terms = errands.shelf(duty), duty.invitation.routes, self.means.knowledge.terms
        self._set(duty=duty, held=self.state.held | ready)
        if terms and "adopted" in ready and ("adopted-backbone" in ready) == ("adopted-backbone" in routes):
            parts = tuple(held.blob for held in errands.parts(ready, "adopted-backbone", "adopted"))
            if (deployed := Deployed(card=terms.card, model=ready["adopted"].model, parts=parts)) != self.deployed:
                self.deployed = deployed
                self._out.append(Save("deployed", deployed))

    def _repeat(self, make: Callable[[], Any]) -> None:
        if self._due(self._retry_at_s):
            self._send(make())
            self._retry_at_s, self._retry_s = self._now_s + self._retry_s, min(2 * self._retry_s, LAST_RETRY_S)
            self._due(self._retry_at_s)

    def _ask_at_once(self, again_s: float = FIRST_RETRY_S) -> None:
        self._retry_at_s, self._retry_s = -math.inf, again_s

    def _send(self, message: Message) -> None:
        self._out.append(Send(COORDINATOR, message))

    def _start(self, job: Record, plan: Plan | None = None) -> None:
        cost = plan.option.work if plan else None
        self._job, self._plan, self._started_s = job, plan, self._now_s
        self.work_w = cost.energy_j / cost.time_s if cost and cost.time_s else 0.0
        self._meter.mark(self.means.reading.board_j, self._now_s)
        self._out.append(Run(job, cost))

    def _set(self, **fields: Any) -> None:
        self.state = self.state.changed(**fields)
        self._out.append(Save("state", self.state))

    def _note_stock(self, stock: Stock, **fields: Any) -> None:
        self._introduced &= stock.classes == self.means.knowledge.stock.classes
        self._learn(stock=stock, **fields)

    def _learn(self, **fields: Any) -> None:
        self.means.learn(self.means.knowledge.changed(**fields))
        self._out.append(Save("knowledge", self.means.knowledge))


def _standing(offer: Offer) -> tuple[bool, bool]:
    """What the coordinator must hear of at once when it changes."""
    return offer.margin_j > 0, offer.cost_j is not None
