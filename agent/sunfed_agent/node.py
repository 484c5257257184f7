"""A node as a pure state machine: an event, the time and a reading go in, and actions come out.

A turn runs from an offer to its end. The node offers when its window opens; if invited, it checks its margin again,
fetches the model, plans, trains and announces its update until a receipt comes. `_advance` looks only at the state,
never at the event, so the same code starts a step and resumes it after a power cut.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sunfed.history import Hour, Turn
from sunfed.jobs import Applied, Apply, Failed, Survey, Surveyed, Train, Trained
from sunfed.machine import Action, Connected, Done, Event, Fetch, Fetched, Log, Received, Run, Save, Send, Stop, Timed
from sunfed.messages import COORDINATOR, Decline, Invitation, Message, Offer, Pass, Receipt, Standby, Terms, Update
from sunfed.profile import Profile
from sunfed.radio import Radio
from sunfed.records import Record, seed_for
from sunfed.units import HOUR_S
from sunfed_agent.control import planner, window
from sunfed_agent.control.budget import SAMPLE_S, Budget, Margin
from sunfed_agent.control.planner import Limits, Plan
from sunfed_agent.control.settings import BudgetSettings
from sunfed_agent.control.weather import KEPT_HOURS, Tally
from sunfed_agent.power.sensor import Reading
from sunfed_agent.state import Duty, Knowledge, NodeState

SURVEY_S = HOUR_S
FIRST_RETRY_S, LAST_RETRY_S = 5.0, 600.0


@dataclass(frozen=True)
class NodeSetup:
    name: str
    budget: BudgetSettings
    profile: Profile
    radio: Callable[[int], Radio]  # the link during a given turn


class Node(Timed):
    def __init__(self, setup: NodeSetup, saved: dict[str, Any]) -> None:
        super().__init__()
        self.setup = setup
        self.state = NodeState.model_validate(saved.get("state", {}))
        tallies = (Tally.model_validate(value) for key, value in saved.items() if key.startswith("hour/"))
        self.budget, self.work_w = Budget(setup.budget, tallies), 0.0
        self._learn(Knowledge.model_validate(saved.get("knowledge", {})))
        self._reading = Reading(None, None, None, None)
        self._opening_s: float | None = None
        self._offer: Offer | None = None
        self._introduced = False
        self._retry_at_s, self._retry_s = -math.inf, FIRST_RETRY_S
        self._job: Record | None = None
        self._plan: Plan | None = None
        self._stopping = False

    def blobs_in_use(self) -> set[str]:
        state, duty = self.state, self.state.duty
        digests = {*state.held.values(), state.residual}
        if duty:
            digests |= {blob.digest for blob in duty.invitation.route.blobs} | {duty.update and duty.update.blob.digest}
        return {digest for digest in digests if digest}

    def handle(self, event: Event, now_s: float, reading: Reading) -> list[Action]:
        self._begin(now_s, wake_s=(now_s // SAMPLE_S + 1) * SAMPLE_S)
        self._reading = reading
        if completed := self.budget.observe(reading, now_s, self.work_w):
            self._record(completed)
        match event:
            case Received(_, message):
                self._hear(message)
            case Fetched(_, blob) if duty := self.state.duty:
                self._set(duty=duty.changed(missing=tuple(other for other in duty.missing if other != blob)))
            case Done(result):
                self._collect(result)
            case Connected():
                self._ask_at_once()
        self._advance()
        return self._out

    def _record(self, completed: list[Tally]) -> None:
        self._out += [Save(f"hour/{tally.hour % KEPT_HOURS}", tally) for tally in completed]
        last = completed[-1]
        hour = Hour(
            stored_j=self._reading.stored_j,
            capacity_j=self._reading.capacity_j,
            threshold_j=self._margin().threshold_j,
            solar_w=last.solar_j / last.seen_s,
            load_w=last.load_j / last.seen_s,
        )
        self._out.append(Log(hour))

    # Events

    def _hear(self, message: Message) -> None:
        duty, offer = self.state.duty, self._offer
        match message:
            case Terms():
                self._introduced = False  # a coordinator that has lost its store sends the terms too
                if message != self._knowledge.terms and not duty:
                    self._learn(self._knowledge.changed(terms=message))
                    self._ask_at_once()
            case Standby() if offer and message.turn == offer.turn:
                self._introduced = offer.classes is not None or self._introduced
                self._retry_at_s = self._now_s + LAST_RETRY_S
            case Pass() if offer and message.turn == offer.turn:
                self._introduced = offer.classes is not None or self._introduced
                self._end_turn(Turn(round=message.round, margin_j=offer.margin_j, reason=offer.reason or "not invited"))
            case Invitation() if duty and message.round == duty.invitation.round:
                pass
            case Invitation() if not duty and message.turn == self.state.turn and self._knowledge.terms:
                self._introduced = True
                self._consider(message)
            case Invitation():
                self._send(Decline(round=message.round, reason="the offer has lapsed"))
            case Receipt() if duty and duty.update and message.round == duty.update.round:
                self._end_duty(duty, message.refusal and f"the update was refused: {message.refusal}")

    def _consider(self, invitation: Invitation) -> None:
        route, margin = invitation.route, self._margin()
        missing = () if route.model in self.state.held else route.blobs
        duty = Duty(
            invitation=invitation,
            deadline_s=self._now_s + invitation.remaining_s,
            margin_j=margin.energy_j,
            missing=missing,
        )
        plan, reason = self._choose(margin, sum(blob.size_bytes for blob in missing), duty)
        if route.base and route.base not in self.state.held:
            plan, reason = None, "the model to patch is no longer here"
        if plan:
            self._offer = None
            self._set(duty=duty)
        else:
            self._decline(duty, reason)

    def _collect(self, result: Record) -> None:
        job, duty = self._job, self.state.duty
        self._job, self._stopping, self.work_w = None, False, 0.0
        match result:
            case Surveyed():
                self._introduced &= result.classes == self._knowledge.classes
                self._note_survey(samples=result.samples, classes=result.classes, problem="")
            case Failed() if isinstance(job, Survey):
                self._note_survey(samples=0, problem=result.reason)
            case Failed() if duty:
                if result.cause == "blob":  # start again from a whole model
                    self._set(held={}, residual=None)
                self._decline(duty, result.reason)
            case Applied() if isinstance(job, Apply):
                self._set(held={job.model: result.weights.digest})
            case Trained() if duty and self._plan:
                update = Update(
                    round=duty.invitation.round,
                    blob=result.update,
                    samples=max(1, result.samples),
                    config=self._plan.option.config,
                    energy_j=self._plan.energy_j,
                )
                self._set(duty=duty.changed(update=update), residual=result.residual and result.residual.digest)
                self._ask_at_once()

    # Steps

    def _advance(self) -> None:
        duty = self.state.duty
        if self._job:
            if duty and self._plan and isinstance(self._job, Train) and not self._stopping:
                self._stop_in_time(duty, self._plan)
            return
        if duty:
            self._serve(duty)
        if not self.state.duty and not self._job:
            self._await_window()

    def _stop_in_time(self, duty: Duty, plan: Plan) -> None:
        """A board slower than its table sends what it has, rather than miss every deadline."""
        stop_s = duty.deadline_s - 2 * plan.latency_s - 0.02 * duty.invitation.remaining_s
        if self._due(stop_s):
            self._stopping = True
            self._out.append(Stop())

    def _serve(self, duty: Duty) -> None:
        route = duty.invitation.route
        if self._due(duty.deadline_s):
            self._end_duty(duty, "the round's deadline passed")
        elif duty.update:
            self._repeat(lambda: duty.update)
        elif duty.missing:
            self._out.append(Fetch(COORDINATOR, duty.missing))
        elif route.model in self.state.held:
            self._train(duty)
        elif route.base:
            patches = tuple(blob.digest for blob in route.blobs)
            self._start(Run(Apply(base=self.state.held[route.base], patches=patches, model=route.model)))
        elif len(route.blobs) == 1:
            self._set(held={route.model: route.blobs[0].digest})
            self._train(duty)
        else:
            self._decline(duty, "the invitation names no model")

    def _train(self, duty: Duty) -> None:
        terms = self._knowledge.terms
        self._plan, reason = self._choose(self._margin(), 0, duty)
        if not (self._plan and terms):
            return self._decline(duty, reason)
        job = Train(
            card=terms.card,
            weights=self.state.held[duty.invitation.route.model],
            config=self._plan.option.config,
            recipe=terms.recipe,
            seed=seed_for(terms.seed, self.setup.name, duty.invitation.round),
            residual=self.state.residual,
        )
        self._start(Run(job, self._plan.option.work))
        self._stop_in_time(duty, self._plan)

    def _await_window(self) -> None:
        if self._opening_s is None:
            earliest_s = max(self._now_s, self.state.earliest_s or self._now_s)
            self._opening_s = max(self.budget.opening_s(earliest_s), self.state.earliest_s or -math.inf)
        if not self._due(self._opening_s):
            return
        if self._due(self._opening_s + window.OPEN_S):
            self._end_turn(Turn(round=None, margin_j=self._margin().energy_j, reason="no round took up the offer"))
            self._await_window()
        elif not self._offer and self._survey_is_due():
            self._start(Run(Survey()))
        else:
            self._repeat(self._make_offer)

    def _survey_is_due(self) -> bool:
        surveyed_s = self._knowledge.surveyed_s
        return surveyed_s is None or (self._now_s - surveyed_s >= SURVEY_S and self._margin().energy_j > 0)

    def _make_offer(self) -> Offer:
        terms, margin, radio = self._knowledge.terms, self._margin(), self.setup.radio(self.state.turn)
        model_bytes = planner.wire_bytes(terms.card.sizes[0], int8=False) if terms else 0
        down_bytes = model_bytes // 4 if terms and self.state.held and True in terms.recipe.int8 else model_bytes
        plan, reason = self._choose(margin, down_bytes, None)
        opened_s = self._opening_s or self._now_s
        earliest_s = self.budget.earliest_next_s(opened_s, self._now_s, plan is not None)
        self._offer = Offer(
            turn=self.state.turn,
            terms=self._terms_digest,
            stored_j=self._reading.stored_j,
            margin_j=margin.energy_j,
            link_bps=radio.rate_bps,
            samples=self._knowledge.samples,
            latency_s=plan.latency_s if plan else radio.latency_s(down_bytes, model_bytes),
            cost_j=plan.energy_j if plan else None,
            reason=reason,
            held=tuple(self.state.held),
            classes=None if self._introduced else self._knowledge.classes,
            expires_in_s=opened_s + window.OPEN_S - self._now_s,
            next_in_s=max(0.0, self.budget.opening_s(earliest_s) - self._now_s),
        )
        return self._offer

    def _margin(self) -> Margin:
        return self.budget.margin(self._reading, self._now_s)

    def _choose(self, margin: Margin, down_bytes: int, duty: Duty | None) -> tuple[Plan | None, str]:
        """Return the best plan, or the reason why there is none."""
        if margin.energy_j <= 0:
            return None, margin.reason
        if not self._options:
            return None, self._knowledge.problem or "there is no training data"
        limits = Limits(margin.energy_j)
        if duty:
            limits = Limits(margin.energy_j, duty.deadline_s - self._now_s, duty.invitation.max_epochs)
        plan = planner.choose(self._options, self.setup.radio(self.state.turn), down_bytes, limits)
        in_time = f" and {limits.time_s:.0f} s" if duty else ""
        return plan, "" if plan else f"no configuration fits in {margin.energy_j:.3g} J{in_time}"

    # Endings

    def _decline(self, duty: Duty, reason: str) -> None:
        self._send(Decline(round=duty.invitation.round, reason=reason))
        self._end_duty(duty, reason)

    def _end_duty(self, duty: Duty, reason: str) -> None:
        self._out.append(Fetch(COORDINATOR, ()))
        spent = {"config": duty.update.config, "energy_j": duty.update.energy_j} if duty.update else {}
        self._end_turn(
            Turn.model_validate(spent | {"round": duty.invitation.round, "margin_j": duty.margin_j, "reason": reason})
        )

    def _end_turn(self, turn: Turn) -> None:
        could_work = turn.config is not None or bool(self._offer and self._offer.cost_j is not None)
        earliest_s = self.budget.earliest_next_s(self._opening_s or self._now_s, self._now_s, could_work)
        self._out.append(Log(turn))
        self._set(turn=self.state.turn + 1, earliest_s=earliest_s, duty=None)
        self._opening_s = self._offer = None
        self._ask_at_once()

    # Helpers

    def _repeat(self, make: Callable[[], Any]) -> None:
        if self._due(self._retry_at_s):
            self._send(make())
            self._retry_at_s, self._retry_s = self._now_s + self._retry_s, min(2 * self._retry_s, LAST_RETRY_S)
            self._due(self._retry_at_s)

    def _ask_at_once(self) -> None:
        self._retry_at_s, self._retry_s = -math.inf, FIRST_RETRY_S

    def _send(self, message: Message) -> None:
        self._out.append(Send(COORDINATOR, message))

    def _start(self, run: Run) -> None:
        self._job = run.job
        self.work_w = run.cost.energy_j / run.cost.time_s if run.cost and run.cost.time_s else 0.0
        self._out.append(run)

    def _set(self, **fields: Any) -> None:
        self.state = self.state.changed(**fields)
        self._out.append(Save("state", self.state))

    def _note_survey(self, **fields: Any) -> None:
        self._learn(self._knowledge.changed(surveyed_s=self._now_s, **fields))

    def _learn(self, knowledge: Knowledge) -> None:
        terms, samples = knowledge.terms, knowledge.samples
        self._knowledge = knowledge
        self._terms_digest = terms.digest() if terms else None
        self._options = (
            planner.table(terms.card, terms.recipe, self.setup.profile, samples) if terms and samples else []
        )
        self._out.append(Save("knowledge", knowledge))
