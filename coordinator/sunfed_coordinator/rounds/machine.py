"""The coordinator as a pure state machine, with the project's one round loop.

A round is: gather offers, select, invite, pull updates until all are in or the deadline passes, take them into the
model, evaluate. `_advance` looks only at the state, so the same code starts a step and resumes it after a power cut.
"""

import math
from typing import Any

from sunfed.protocol import codes
from sunfed.protocol.events import (
    Action,
    Connected,
    Damaged,
    Done,
    Event,
    Fetched,
    Log,
    Received,
    Reconfigured,
    Run,
    Save,
    Send,
    Timed,
    Undecodable,
)
from sunfed.protocol.jobs import Create, Created, Evaluate, Evaluated, Failed
from sunfed.protocol.messages import Decline, Invitation, Message, Offer, Pass, Standby, Terms, Update
from sunfed.records import Record
from sunfed.units import DAY_S
from sunfed_coordinator.rounds import invitations as inviting
from sunfed_coordinator.rounds import pending_updates, round_log
from sunfed_coordinator.rounds.course import Course
from sunfed_coordinator.rounds.offer_pool import OfferPool
from sunfed_coordinator.rounds.participants import Participants
from sunfed_coordinator.selection import Selector
from sunfed_coordinator.state.fleet import FleetState, OpenRound, RejectedNode
from sunfed_coordinator.state.progress import Aggregate, Aggregated, GlobalState
from sunfed_coordinator.state.roster import Roster
from sunfed_coordinator.state.trial import Orders, Trial

JOB_RETRY_S = 300.0
MAX_REJECTED = 1000


class Coordinator(Timed):
    def __init__(self, trial: Trial, saved: dict[str, Any], selector: Selector | None = None) -> None:
        super().__init__()
        self.trial, self.orders, self.selector = trial, Orders(), selector
        self.state = FleetState.model_validate(saved.get("state", {}))
        self.roster = Roster(saved, self._act)
        self.failure: Failed | None = None  # of the latest job
        self.waiting_for = ""  # why no round is open
        self._participants = Participants(self.roster, self.state.round if self.state.open else None, self._act)
        self._offer_pool = OfferPool()
        self._passed: dict[str, Pass] = {}
        self._publish_terms()
        self._job: Record | None = None
        self._aggregating: tuple[str, ...] = ()  # the pending updates in the running job
        self._unsettled = True  # there may be something to take into the model
        self._retry_at_s = -math.inf

    @property
    def finished(self) -> bool:
        return not self.state.open and self.state.round >= (self.trial.rounds or math.inf)

    def blobs_in_use(self) -> set[str]:
        state, roster = self.state, self.roster
        updates = [*self._participants.announced.values(), *(pending.update for pending in roster.pending.values())]
        models = state.progress.blobs() if state.progress else {state.created.weights.digest if state.created else ""}
        statistics = {holding.statistics or "" for holding in roster.holdings.values()}
        return (models | statistics | {update.blob.digest for update in updates}) - {""}

    def serves(self, digest: str) -> bool:
        """Published models alone, so that no node can read another's update."""
        return digest in self._published

    def carried(self, size_bytes: int, now_s: float) -> list[Action]:
        return []

    def handle(self, event: Event, now_s: float) -> list[Action]:
        self._begin(now_s)
        match event:
            case Received(node, _) | Undecodable(node, _) if node in self.orders.revoked:
                pass
            case Received(node, message):
                self._hear(node, message)
            case Undecodable(node, problem, outdated):
                self._reject(node, problem, outdated=outdated)
            case Fetched(node, blob):
                self._participants.accept(node, blob)
                self._unsettled = True
            case Damaged(node, _) if node in self._participants.announced:
                self._participants.blame(node, "its update arrived damaged twice", now_s)
            case Done(result):
                self._collect(result)
            case Connected():
                self._participants.greet()
            case Reconfigured(record):
                self._obey(record)
        if not self._job and self._due(self._retry_at_s):
            self._advance()
        return self._out

    # Events

    def _hear(self, node: str, message: Message) -> None:
        seat = self._participants.seat(node)
        match message:
            case Offer():
                self._hear_offer(node, message)
            case Update() if self.state.progress:
                self._participants.hear(node, message, self.state.progress, self._largest_update_bytes, self._now_s)
            case Decline() if seat and seat.invitation.round == message.round and not seat.answered:
                self._participants.settle(node, "refused", message.reason or "declined")

    def _hear_offer(self, node: str, offer: Offer) -> None:
        course, limit = self._course(), self.trial.round.max_samples
        if offer.samples > limit:
            problem = f"it claims {offer.samples} samples, and round.max_samples is {limit}"
            return self._reject(node, problem, offer.turn)
        if offer.classes is not None and (problem := self.roster.introduce(node, offer.classes)):
            return self._reject(node, problem, offer.turn)
        self.roster.rejected.drop(node)
        if not (course and self._terms) or node not in self.roster.members or offer.terms != self._terms_digest:
            self._offer_pool.expect(node)
            return self._send(node, self._terms) if self._terms else None
        if (seat := self._participants.seat(node)) and seat.invitation.turn == offer.turn:
            if node in self._participants.outstanding and self.state.open:
                return self._participants.remind(node, self.state.open.deadline_s - self._now_s)
            if seat.answered or node in self._participants.announced:  # a late copy
                return self._send(node, Pass(turn=offer.turn, round=seat.invitation.round))
        elif seat and seat.invitation.turn < offer.turn and not seat.answered:  # its decline was lost
            self._participants.settle(node, "refused", "it moved on without an update")
        if (answer := self._passed.get(node)) and answer.turn == offer.turn:
            return self._send(node, answer)
        if delivery := inviting.delivery(course, offer):
            self._offer_pool.expect(node)
            return self._send(node, delivery)
        member = self.roster.members[node]
        if offer.samples != member.samples or offer.margin_j > member.initial_j:
            self.roster.amend(node, samples=offer.samples, initial_j=max(offer.margin_j, member.initial_j))
        self._offer_pool.add(node, offer, self._now_s)
        paused = self.roster.refusals.reason(node, self._now_s)
        self._send(
            node, Standby(turn=offer.turn, reason=paused or self.waiting_for, code=codes.PAUSED if paused else "")
        )

    def _reject(self, node: str, problem: str, turn: int = 0, outdated: bool = False) -> None:
        rejected, entry = self.roster.rejected, RejectedNode(problem=problem, outdated=outdated)
        if rejected.get(node) != entry and len(rejected) < MAX_REJECTED:
            rejected.put(node, entry)
        self._offer_pool.forget(node)
        self._send(node, Standby(turn=turn, reason=problem[:1000]))  # so that the node's own log shows it too

    def _obey(self, record: Record) -> None:
        if isinstance(record, Trial):
            self.trial = record
            self.roster.refusals.clear()
            self._publish_terms()
            self._out += [Send(node, self._terms) for node in self.roster.members if self._terms]
        elif isinstance(record, Orders):
            self.orders = record
            if record.mode == "stopped":
                self._participants.refuse_outstanding("the trial is stopped", "stopped")
            elif self._rollbacks_due():
                self._participants.refuse_outstanding("the model is being rolled back")
            for node in sorted(self.roster.members.keys() & record.revoked):
                self._participants.refuse(node, "this node is revoked")
                self._offer_pool.forget(node)
                self.roster.expel(node)
            self.waiting_for = "" if record.mode == "running" else f"the trial is {record.mode}"
        self._unsettled, self._retry_at_s = True, -math.inf
        self._offer_pool.stir()

    def _collect(self, result: Record) -> None:
        job, self._job = self._job, None
        self.failure = result if isinstance(result, Failed) else None
        match result:
            case Created() if isinstance(job, Create):
                self._set(created=result, created_for=job.recipe.prune)
                self._publish_terms()
            case Aggregated() if isinstance(job, Aggregate):
                pending_updates.record_result(self.roster, job, self._aggregating, result)
                pending_updates.count_answers(self.roster, job, result, self._now_s)
                self._note(result.note, *(f"{node}: refused, as {why}" for node, why in result.refused.items()))
                if job.step == "roll back":
                    done = len(self.orders.rollbacks) - len(self._rollbacks_due())
                    self._set(rollbacks=(*self.orders.rollbacks[:done], job.round))
                elif job.step == "nominate":
                    self._set(nominated_s=self._now_s)
                self._move(result.progress)
                if job.step == "begin" and self._terms:
                    self._out += [Send(node, self._terms) for node in self.roster.members]
            case Evaluated() | Failed() if isinstance(job, Evaluate):
                self._note(f"evaluation failed: {result.reason}" if isinstance(result, Failed) else "")
                self._set(evaluated=None if self.failure else result, evaluated_model=job.parts[-1].model)
            case Failed():
                self._retry_at_s = self._now_s + JOB_RETRY_S

    # Steps

    def _advance(self) -> None:
        state, participants = self.state, self._participants
        if not state.created or state.created_for != self.trial.recipe.prune:
            return self._start(Create(recipe=self.trial.recipe))
        if not (course := self._course()):
            first = state.created.weights
            return self._start(
                Aggregate(step="begin", progress=first, card=state.created.card, trial=self.trial, round=0)
            )
        if state.open and participants.outstanding:
            if not self._due(state.open.deadline_s):
                if self._due(participants.remind_at_s):
                    participants.remind_all(state.open.deadline_s - self._now_s, self._now_s)
                    self._due(participants.remind_at_s)
                return
            for node in sorted(participants.outstanding):
                participants.settle(node, "late", "no update came before the deadline")
        if (self._unsettled or state.open) and self._settle(course, state.created):
            return
        if state.open:
            self._close(state.open)
        if not self.finished and self.orders.mode == "running":
            self._gather(course)

    def _settle(self, course: Course, created: Created) -> bool:
        """Start the next job that the stored updates and the orders call for, if there is one."""
        state, adopted = self.state, course.progress.adopted
        self._note(*pending_updates.drop_outdated(course))
        back_to = self._rollbacks_due()
        waited_s = self._now_s - state.nominated_s
        job, self._aggregating = pending_updates.next_job(
            course, state.round, back_to[0] if back_to else None, waited_s
        )
        if job:
            self._start(job)
        elif created.has_test_data and state.round and adopted and adopted.weights.model != state.evaluated_model:
            self._start(Evaluate(card=created.card, parts=adopted.parts()))
        self._unsettled = self._job is not None
        return self._unsettled

    def _gather(self, course: Course) -> None:
        offer_pool, wait_s = self._offer_pool, self.trial.round.gather_s
        at_least = 1 if self.state.round else self.trial.round.first_nodes
        if not offer_pool.is_complete(self.roster.members, at_least, wait_s, self._now_s):
            self._due(offer_pool.wake_at_s)
            return
        offers, waits, refusals = offer_pool.offers(self._now_s), self.roster.waits, self.roster.refusals
        if waits.review(self._now_s):
            self._unsettled = True
            return self._advance()
        if progress := course.awakened(offers):
            waits.end(waits.since_s)
            for node in course.newcomers(offers):
                self.roster.amend(node, wakings=self.roster.members[node].wakings + 1)
            self._move(progress)
            return self._advance()
        if job := pending_updates.growth(course, self.state.round):
            self._aggregating = ()
            return self._start(job)
        call = course.call(offers)
        if call.lacking and call.work and (call.work == "statistics" or self.roster.waiting(call.work)):
            waits.begin(call.lacking, self._now_s)
        if refusals:
            rested = (node for node in call.offers if not refusals.reason(node, self._now_s, call.work))
            call = call._replace(offers={node: call.offers[node] for node in rested})
        number, invitations = self.state.round + 1, dict[str, Invitation]()
        if call.work:
            invitations, cohort = inviting.invite(course, call.work, call, number, self.state.cohort, self.selector)
            if cohort != self.state.cohort:
                self._set(cohort=cohort)
        passed = {} if course.staged else offers.keys() - invitations.keys()
        offer_pool.close([*invitations, *passed], wait_s, self._now_s)
        self.waiting_for = "" if invitations else call.shortfall(len(offers))
        # The staged course holds no round without work, but for one a day that records why.
        quiet_s = self._now_s - (self.state.closed_s or self._now_s)
        if call.work and offers and (invitations or not course.staged or quiet_s >= DAY_S):
            remaining_s = max((invitation.remaining_s for invitation in invitations.values()), default=0.0)
            self._note(self.waiting_for)
            self._set(
                round=number, open=OpenRound(work=call.work, deadline_s=self._now_s + remaining_s, offers=len(offers))
            )
            self._participants.open(invitations, course.progress, self._now_s)
            for node in sorted(passed):
                self._passed[node] = Pass(turn=offers[node].turn, round=number)
                self._send(node, self._passed[node])
            self._advance()
        elif self.state.closed_s is None:
            self._set(closed_s=self._now_s)

    def _close(self, round_: OpenRound) -> None:
        seats = {node: seat for node in self._participants.seated if (seat := self._participants.seat(node))}
        row, model = round_log.make_row(self.state, round_, seats, self.roster.classes)
        self._set(open=None, notes=(), closed_s=self._now_s, reported_model=model)
        self._participants.seated = []
        self._offer_pool.stir()
        self._out.append(Log(row))

    # Helpers

    def _course(self) -> Course | None:
        created, progress = self.state.created, self.state.progress
        return Course(self.trial, created.card, progress, self.roster) if created and progress else None

    def _rollbacks_due(self) -> tuple[int, ...]:
        """Compared by value, so that an order still counts after the file of orders was deleted and begun again."""
        asked, done = self.orders.rollbacks, self.state.rollbacks
        same = next((at for at, pair in enumerate(zip(asked, done, strict=False)) if pair[0] != pair[1]), len(done))
        return asked[same:]

    def _move(self, progress: GlobalState) -> None:
        self._set(progress=progress)
        self._published, self._unsettled = progress.published(), True
        self._offer_pool.stir()

    def _publish_terms(self) -> None:
        created, trial = self.state.created, self.trial
        self._published = self.state.progress.published() if self.state.progress else set()
        self._terms, self._terms_digest, self._largest_update_bytes = None, None, 0
        if created:
            held_out = trial.course.validation_share, 0.0 if created.has_test_data else trial.course.test_share
            staged = trial.recipe.course == "staged"
            self._terms = Terms(
                card=created.card, recipe=trial.recipe, seed=trial.seed, held_out=held_out if staged else ()
            )
            self._terms_digest = self._terms.digest()
            # Float values and their kept indices, or statistics, with as many classes as there may be.
            self._largest_update_bytes = 8 * created.card.sizes[0].values + (256 << 20)

    def _note(self, *notes: str) -> None:
        if any(notes):
            self._set(notes=(*self.state.notes, *filter(None, notes))[-round_log.MAX_NOTES :])

    def _act(self, action: Action) -> None:
        self._out.append(action)

    def _send(self, node: str, message: Message) -> None:
        self._out.append(Send(node, message))

    def _start(self, job: Record) -> None:
        self._job = job
        self._out.append(Run(job))

    def _set(self, **fields: Any) -> None:
        self.state = self.state.changed(**fields)
        self._out.append(Save("state", self.state))
