"""What a node has to work with: energy, bytes and data. It says what they afford, and puts that into an offer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sunfed.history import Hour
from sunfed.jobs import Cost
from sunfed.machine import Action, Log, Save
from sunfed.messages import Features, Offer
from sunfed.profile import Profile
from sunfed.radio import Radio
from sunfed.setbacks import Setbacks
from sunfed.staging import MIN_CLASS_SAMPLES
from sunfed.task import NO_DATA
from sunfed.units import DAY_S, HOUR_S
from sunfed_agent.control import window
from sunfed_agent.control.allowance import Allowance, Traffic
from sunfed_agent.control.budget import Budget, Margin
from sunfed_agent.control.planner import Limits, Plan, Planner, Situation, wire_bytes
from sunfed_agent.control.settings import BudgetSettings
from sunfed_agent.control.weather import KEPT_HOURS, Tally
from sunfed_agent.power.sensor import Reading
from sunfed_agent.state import Duty, Knowledge, NodeState

SURVEY_S = 3 * HOUR_S
DATA_AWAY_SURVEY_S = HOUR_S / 2  # such a survey ends at once
WARY_S = 7 * DAY_S  # after a crash in training, batches stay smaller for this long


@dataclass(frozen=True)
class NodeSetup:
    name: str
    budget: BudgetSettings
    profile: Profile
    radio: Callable[[int], Radio]  # the link during a given turn
    serves: bool = True  # fetch each adopted model, for inference, even when sitting out


class Choice(NamedTuple):
    margin: Margin
    plan: Plan | None
    reason: str = ""  # why there is none


class Means:
    def __init__(self, setup: NodeSetup, saved: Mapping[str, Any], act: Callable[[Action], None]) -> None:
        self._setup, self._act = setup, act
        tallies = (Tally.model_validate(value) for key, value in saved.items() if key.startswith("hour/"))
        self.budget = Budget(setup.budget, tallies)
        self.allowance = Allowance(setup.budget.monthly_mb * 1e6, Traffic.model_validate(saved.get("traffic", {})))
        self.reading, self.now_s = Reading(None, None, None, None), 0.0
        self.knowledge: Knowledge = Knowledge.model_validate(saved.get("knowledge", {}))
        self._know(self.knowledge)
        self.setbacks = Setbacks.model_validate(saved.get("setbacks", {}))

    def observe(self, reading: Reading, now_s: float, work_w: float) -> None:
        self.reading, self.now_s = reading, now_s
        if completed := self.budget.observe(reading, now_s, work_w):
            for tally in completed:
                self._act(Save(f"hour/{tally.hour % KEPT_HOURS}", tally))
            last = completed[-1]
            hour = Hour(
                stored_j=reading.stored_j,
                capacity_j=reading.capacity_j,
                threshold_j=self.margin().threshold_j,
                solar_w=last.solar_j / last.seen_s,
                load_w=last.load_j / last.seen_s,
            )
            self._act(Log(hour))

    def learn(self, **fields: Any) -> None:
        knowledge = self.knowledge.changed(**fields)
        if knowledge.crashed_batch and self.now_s - knowledge.crashed_s >= WARY_S:
            knowledge = knowledge.changed(crashed_batch=None)
        if knowledge.changed(surveyed_s=None) == self.knowledge.changed(surveyed_s=None):  # as most surveys find
            self.knowledge = knowledge
        else:
            self._know(knowledge)
        self._act(Save("knowledge", knowledge))

    def correct(self, kind: Literal["train", "forward"], planned: Cost, metered: Cost) -> None:
        corrections = self.knowledge.corrections
        self.learn(corrections=corrections.changed(**{kind: getattr(corrections, kind).after(planned, metered)}))

    def note_setbacks(self, setbacks: Setbacks) -> None:
        if setbacks != self.setbacks:
            self.setbacks = setbacks
            self._act(Save("setbacks", setbacks))

    def doubt_stock(self) -> None:
        """Make a survey due, though not before there is energy for it."""
        if (surveyed_s := self.knowledge.surveyed_s) is not None:
            self.knowledge = self.knowledge.changed(surveyed_s=surveyed_s - SURVEY_S)

    def survey_is_due(self) -> bool:
        surveyed_s = self.knowledge.surveyed_s
        every_s = DATA_AWAY_SURVEY_S if self.knowledge.problem.startswith(NO_DATA) else SURVEY_S
        return surveyed_s is None or (self.now_s - surveyed_s >= every_s and self.margin().energy_j > 0)

    def margin(self) -> Margin:
        return self.budget.margin(self.reading, self.now_s)

    def spare_bytes(self) -> int:
        return self.allowance.spare_bytes(self.now_s)

    def choose(self, turn: int, down_bytes: int, duty: Duty | None) -> Choice:
        """Plan a duty's work or, with no duty, the training to offer."""
        margin, stock = self.margin(), self.knowledge.stock
        if margin.energy_j <= 0:
            return Choice(margin, None, margin.reason)
        if not (self._planner and stock.samples):
            return Choice(margin, None, self.knowledge.problem or "there is no training data")
        if paused := self.setbacks.reason(self.now_s, duty.invitation.work if duty else "train"):
            return Choice(margin, None, paused)
        if stock.samples < MIN_CLASS_SAMPLES:
            return Choice(
                margin, None, f"an update would expose its {stock.samples} samples; {MIN_CLASS_SAMPLES} are needed"
            )
        limits = Limits(margin.energy_j, traffic_bytes=self.spare_bytes())
        situation = Situation(self._setup.radio(turn), down_bytes, limits, margin.spill_j)
        if plan := self._plan(self._planner, situation, duty):
            return Choice(margin, plan)
        unmetered = situation._replace(limits=limits._replace(traffic_bytes=math.inf))
        if self._plan(self._planner, unmetered, duty):
            left_mb, monthly_mb = max(0, limits.traffic_bytes) / 1e6, self._setup.budget.monthly_mb
            return Choice(margin, None, f"only {left_mb:.0f} MB of the month's {monthly_mb:.0f} MB are left to use")
        in_time = f" and {max(0, duty.deadline_s - self.now_s):.0f} s" if duty else ""
        return Choice(margin, None, f"no configuration fits in {margin.energy_j:.3g} J{in_time}")

    def offer(self, state: NodeState, opened_s: float, serving: str | None, introduced: bool) -> Offer:
        terms, stock, radio = self.knowledge.terms, self.knowledge.stock, self._setup.radio(state.turn)
        model_bytes = wire_bytes(terms.card.sizes[0], int8=False) if terms else 0
        down_bytes = model_bytes // 4 if terms and state.held and True in terms.recipe.int8 else model_bytes
        margin, plan, reason = self.choose(state.turn, down_bytes, None)
        earliest_s = self.budget.earliest_next_s(opened_s, self.now_s, margin.energy_j > 0)
        return Offer(
            turn=state.turn,
            terms=self._terms_digest,
            stored_j=self.reading.stored_j,
            margin_j=margin.energy_j,
            spare_bytes=min(max(0, self.spare_bytes()), 1 << 48),
            link_bps=radio.rate_bps,
            samples=stock.samples,
            latency_s=plan.latency_s if plan else radio.latency_s(down_bytes, model_bytes),
            cost_j=plan.energy_j if plan else None,
            reason=reason[:1000],
            held=tuple(dict.fromkeys(held.model for held in state.held.values())),
            serving=serving,
            features=self._features(),
            classes=None if introduced else stock.classes,
            expires_in_s=opened_s + window.OPEN_S - self.now_s,
            next_in_s=min(max(0.0, self.budget.opening_s(earliest_s) - self.now_s), 365 * DAY_S),
        )

    def _know(self, knowledge: Knowledge) -> None:
        self.knowledge = knowledge
        self._terms_digest: str | None = None
        self._planner: Planner | None = None
        if terms := knowledge.terms:
            recipe, profile = terms.recipe, knowledge.corrections.applied(self._setup.profile)
            if knowledge.crashed_batch:
                smaller = tuple(batch for batch in recipe.batch if batch < knowledge.crashed_batch)
                recipe = recipe.changed(batch=smaller or (min(recipe.batch),))
            self._terms_digest, self._planner = terms.digest(), Planner(terms.card, recipe, profile, knowledge.stock)

    def _plan(self, planner: Planner, situation: Situation, duty: Duty | None) -> Plan | None:
        if not (duty and duty.invitation.work):
            return planner.train(situation)
        if duty.config:  # it resumes from a checkpoint, and stops at the deadline with what it has
            return planner.train(situation, only=duty.config)
        invitation, books = duty.invitation, self.knowledge.stock.books
        # The short jobs are taken late too, so only the long ones are cut to the deadline.
        time_s = duty.deadline_s - self.now_s if invitation.work in ("train", "statistics") else math.inf
        limits = situation.limits._replace(time_s=time_s, epochs=invitation.max_epochs)
        backbone = invitation.routes.get("backbone")
        cached = bool(books and backbone and books[0].generation == backbone.model)
        situation = situation._replace(limits=limits, overhead_j=invitation.overhead_j)
        return planner.plan(duty.invitation.work, situation, cached)

    def _features(self) -> Features | None:
        terms, stock, gathered_s = self.knowledge.terms, self.knowledge.stock, self.knowledge.gathered_s
        if not (terms and self._planner and terms.card.has_generations):
            return None
        book = stock.books[0] if stock.books else None
        # Statistics weigh megabytes, so small changes go once a day at most.
        due = gathered_s is None or self.now_s - gathered_s >= DAY_S or stock.backlog >= stock.samples // 20
        return Features(
            generation=book.generation if book else None,
            statistics=book.statistics.digest if book and book.statistics else None,
            backlog=stock.backlog * due,
            releasable=stock.releasable,
            pass_j=self._planner.pass_j,
        )
