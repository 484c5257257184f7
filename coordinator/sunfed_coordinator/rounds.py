"""The coordinator as a pure state machine, with the project's one round loop.

A round is: gather offers, select, invite, pull updates until all are in or the deadline passes, aggregate, evaluate.
`_advance` looks only at the state, so the same code starts a step and resumes it after a power cut.
"""

import math
import random
from typing import Any

from sunfed.history import Contribution, Round
from sunfed.jobs import Create, Created, Evaluate, Evaluated, Failed
from sunfed.machine import Action, Done, Event, Fetch, Fetched, Log, Received, Run, Save, Send, Timed
from sunfed.messages import Decline, Invitation, Message, Offer, Pass, Receipt, Standby, Terms, Update
from sunfed.records import MAX_CLASSES, Blob, Record, seed_for
from sunfed_coordinator import selection
from sunfed_coordinator.gathering import Gathering
from sunfed_coordinator.state import FleetState, Member, OpenRound, Seat
from sunfed_coordinator.trial import Trial
from sunfed_coordinator.versions import Part, Revise, Revised, Version

JOB_RETRY_S = 300.0
LATE = "no update came before the deadline"
_MEMBER = "member/"


class Coordinator(Timed):
    def __init__(self, trial: Trial, saved: dict[str, Any]) -> None:
        super().__init__()
        self.trial = trial
        self.state = FleetState.model_validate(saved.get("state", {}))
        self.members = {
            key.removeprefix(_MEMBER): Member.model_validate(value)
            for key, value in saved.items()
            if key.startswith(_MEMBER)
        }
        self.failure: Failed | None = None  # of the latest job
        self._classes = {name for member in self.members.values() for name in member.classes}
        self._seated = [node for node in sorted(self.members) if self._seat(node)]
        self._outstanding = {node for node in self._seated if not _is_settled(self.members[node].seat)}
        self._announced: dict[str, Update] = {}
        self._passed: dict[str, Pass] = {}
        self._gathering = Gathering(trial.round.gather_s)
        self._publish_terms()
        self._busy = False
        self._retry_at_s = -math.inf

    @property
    def finished(self) -> bool:
        return not self.state.open and self.state.round >= (self.trial.rounds or math.inf)

    def blobs_in_use(self) -> set[str]:
        state = self.state
        updates = [*self._announced.values(), *self._updates().values()]
        first = {state.created.weights.digest} if state.created and not state.version else set()
        return first | (state.version.blobs() if state.version else set()) | {update.blob.digest for update in updates}

    def handle(self, event: Event, now_s: float) -> list[Action]:
        self._begin(now_s)
        match event:
            case Received(node, Offer() as offer):
                self._hear_offer(node, offer)
            case Received(node, Update() as update):
                self._hear_update(node, update)
            case Received(node, Decline() as decline) if node in self._outstanding:
                if decline.round == self.state.round:
                    self._settle(node, refusal=decline.reason or "declined")
            case Fetched(node, blob):
                self._accept(node, blob)
            case Done(result):
                self._collect(result)
        if not self._busy:
            self._advance()
        return self._out

    # Events

    def _hear_offer(self, node: str, offer: Offer) -> None:
        member = self.members.get(node)
        if offer.classes is not None and (member is None or offer.classes != member.classes):
            if len(self._classes.union(offer.classes)) > MAX_CLASSES:
                return
            member = self._save(node, (member or Member()).changed(classes=offer.classes))
            self._classes.update(offer.classes)
        if not self._terms:
            return self._gathering.expect(node)
        if member is None or offer.terms != self._terms_digest:
            self._gathering.expect(node)
            return self._send(node, self._terms)
        if node in self._outstanding and (seat := member.seat):
            if seat.turn == offer.turn:
                return self._invite(node, seat)
            if seat.turn < offer.turn:  # its decline was lost
                self._settle(node, refusal="it moved on without an update")
        if (answer := self._passed.get(node)) and answer.turn == offer.turn:
            return self._send(node, answer)
        if member.seat and member.seat.turn == offer.turn and _is_answered(member.seat):
            return self._send(node, Pass(turn=offer.turn, round=member.seat.round))  # a late copy
        self._gathering.add(node, offer, self._now_s)
        self._send(node, Standby(turn=offer.turn))

    def _hear_update(self, node: str, update: Update) -> None:
        seat = self.members[node].seat if node in self.members else None
        if not seat or seat.round != update.round:
            self._send(node, Receipt(round=update.round, refusal="this node has no seat in that round"))
        elif node not in self._outstanding:
            self._send(node, Receipt(round=update.round, refusal=seat.refusal))
        elif update.blob.size_bytes > self._largest_update_bytes:
            self._settle(node, refusal=f"{update.blob.size_bytes} bytes is more than the model could need")
            self._hear_update(node, update)
        else:
            self._announced[node] = update
            self._out.append(Fetch(node, [update.blob]))

    def _accept(self, node: str, blob: Blob) -> None:
        update = self._announced.get(node)
        if update and update.blob == blob:
            self._settle(node, update=update)
            self._send(node, Receipt(round=update.round))

    def _collect(self, result: Record) -> None:
        self._busy = False
        self.failure = result if isinstance(result, Failed) else None
        match result:
            case Created():
                self._set(created=result, created_for=self.trial.recipe.prune)
                self._publish_terms()
                self._out += [Send(node, self._terms) for node in sorted(self.members) if self._terms]
            case Revised():
                for node, reason in result.refused.items():
                    self._settle(node, update=None, refusal=reason)
                round_ = self.state.open
                self._set(version=result.version, evaluated=None, open=round_ and round_.changed(aggregated=True))
            case Evaluated():
                self._set(evaluated=result)
            case Failed() if self.state.open and self.state.open.aggregated:
                self._close(self.state.open, f"evaluation failed: {result.reason}")
            case Failed():
                self._retry_at_s = self._now_s + JOB_RETRY_S

    # Steps

    def _advance(self) -> None:
        state = self.state
        if not self._due(self._retry_at_s):
            return
        if not state.created or state.created_for != self.trial.recipe.prune:
            self._start(Create(recipe=self.trial.recipe))
        elif not state.version:
            self._start(Revise(base=state.created.weights))
        elif state.open:
            self._run_round(state.open, state.created, state.version)
        elif not self.finished:
            self._gather(state.version)

    def _gather(self, version: Version) -> None:
        at_least = 1 if self.state.round else self.trial.round.first_nodes
        if not self._gathering.is_complete(self.members, at_least, self._now_s):
            self._due(self._gathering.closes_s)
        elif not self._classes.issubset(version.classes):
            self._start(Revise(base=version, classes=tuple(self._classes), int8=self._int8))
        else:
            if offers := self._gathering.take(self._now_s):
                self._open(offers, version)
            self._advance()

    def _open(self, offers: dict[str, Offer], version: Version) -> None:
        trial, number = self.trial, self.state.round + 1
        candidates = []
        for node, offer in offers.items():
            member = self.members[node]
            if offer.margin_j > member.initial_j:
                member = self._save(node, member.changed(initial_j=offer.margin_j))
            candidates.append(
                selection.Candidate(node, offer.margin_j, member.initial_j, offer.cost_j, offer.latency_s)
            )
        rng = random.Random(seed_for(trial.seed, "selection", number))
        cohort = self.state.cohort
        if trial.selection.rule == "fixed" and not cohort:
            cohort = selection.draw_cohort(trial.selection, self.members, rng)
        occasion = selection.Occasion(len(self.members), max(trial.recipe.epochs), set(cohort), rng)
        invited = selection.select(trial.selection, candidates, occasion)
        note = "" if invited else f"none of the {len(offers)} nodes that offered was eligible"
        round_ = OpenRound(deadline_s=self._now_s + trial.round.deadline_s, offers=len(offers), note=note)
        self._set(round=number, open=round_, cohort=cohort)
        self._seated, self._outstanding = sorted(invited), set(invited)
        for node, offer in offers.items():
            if node in invited:
                route = version.route(offer.held)
                seat = Seat(round=number, turn=offer.turn, route=route, max_epochs=invited[node])
                self._save(node, self.members[node].changed(seat=seat))
                self._invite(node, seat)
            else:
                self._passed[node] = Pass(turn=offer.turn, round=number)
                self._send(node, self._passed[node])

    def _run_round(self, round_: OpenRound, created: Created, version: Version) -> None:
        if self._outstanding and not self._due(round_.deadline_s):
            return
        for node in sorted(self._outstanding):
            self._settle(node, refusal=LATE)
        if not round_.aggregated and (updates := self._updates()):
            parts = (Part(node=node, update=u.blob.digest, weight=u.samples) for node, u in updates.items())
            self._start(Revise(base=version, parts=tuple(parts), int8=self._int8))
        elif created.has_test_data and not self.state.evaluated:
            self._set(open=round_.changed(aggregated=True))
            self._start(Evaluate(card=created.card, weights=version.whole.digest))
        else:
            self._close(round_)
            self._advance()

    def _close(self, round_: OpenRound, *notes: str) -> None:
        evaluated = self.state.evaluated
        refusals = [f"{node}: {seat.refusal}" for node in self._seated if (seat := self._seat(node)) and seat.refusal]
        row = Round(
            number=self.state.round,
            offers=round_.offers,
            invited=len(self._seated),
            contributions=tuple(
                Contribution(node=node, config=update.config, samples=update.samples, energy_j=update.energy_j)
                for node, update in self._updates().items()
            ),
            accuracy=evaluated.accuracy if evaluated else None,
            by_class=evaluated.by_class if evaluated else {},
            note="; ".join(filter(None, [round_.note, *refusals, *notes])),
        )
        self._set(open=None)
        self._seated = []
        self._out.append(Log(row))

    # Helpers

    @property
    def _int8(self) -> bool:
        return True in self.trial.recipe.int8

    def _publish_terms(self) -> None:
        created = self.state.created
        self._terms = created and Terms(card=created.card, recipe=self.trial.recipe, seed=self.trial.seed)
        self._terms_digest = self._terms and self._terms.digest()
        # Float values, their kept indices, and a head for as many classes as there may be.
        self._largest_update_bytes = 8 * created.card.sizes[0].values + (128 << 20) if created else 0

    def _seat(self, node: str) -> Seat | None:
        seat = self.members[node].seat
        return seat if seat and self.state.open and seat.round == self.state.round else None

    def _updates(self) -> dict[str, Update]:
        return {node: seat.update for node in self._seated if (seat := self._seat(node)) and seat.update}

    def _invite(self, node: str, seat: Seat) -> None:
        remaining_s = max(0.0, self.state.open.deadline_s - self._now_s) if self.state.open else 0.0
        invitation = Invitation(
            turn=seat.turn, round=seat.round, remaining_s=remaining_s, route=seat.route, max_epochs=seat.max_epochs
        )
        self._send(node, invitation)

    def _settle(self, node: str, **outcome: Any) -> None:
        member = self.members[node]
        if member.seat:
            self._save(node, member.changed(seat=member.seat.changed(**outcome)))
        self._outstanding.discard(node)
        if self._announced.pop(node, None):
            self._out.append(Fetch(node, ()))

    def _send(self, node: str, message: Message) -> None:
        self._out.append(Send(node, message))

    def _start(self, job: Record) -> None:
        self._busy = True
        self._out.append(Run(job))

    def _set(self, **fields: Any) -> None:
        self.state = self.state.changed(**fields)
        self._out.append(Save("state", self.state))

    def _save(self, node: str, member: Member) -> Member:
        self.members[node] = member
        self._out.append(Save(_MEMBER + node, member))
        return member


def _is_settled(seat: Seat | None) -> bool:
    return bool(seat and (seat.update or seat.refusal))


def _is_answered(seat: Seat) -> bool:
    return _is_settled(seat) and seat.refusal != LATE
