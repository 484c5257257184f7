"""What both forms of the staged course share: validation before adoption, and rest once every site has had its say."""

import math
from collections.abc import Collection

from sunfed.formatting import some
from sunfed.protocol.backoff import FREE_TRIES, LONGEST_PAUSE_S
from sunfed.protocol.model_card import Work
from sunfed.units import DAY_S
from sunfed_coordinator import selection
from sunfed_coordinator.courses.base import Course, Offers, RoundRequest, Step
from sunfed_coordinator.state.progress import GlobalState, Stage

KEPT_CHECKS = 2  # of a private node's, for the models that the course rests on
RECHECK_S = DAY_S  # how often a site that is left out is measured again


class StagedCourse(Course):
    VALIDATES = True

    @property
    def usual_stage(self) -> Stage:
        """The stage that unused data starts."""
        raise NotImplementedError

    @property
    def steps_between_checks(self) -> int:
        raise NotImplementedError

    @property
    def is_small(self) -> bool:
        return len(self.roster.members) <= selection.SMALL_FLEET

    @property
    def full_turn(self) -> int:
        """The steps after which a stage would end if it gained nothing."""
        return self.trial.course.patience * self.steps_between_checks

    @property
    def is_worth_steps(self) -> bool:
        return True

    @property
    def is_spent(self) -> bool:
        """Whether validation has stopped improving."""
        return self.progress.stale >= self.trial.course.patience or not (
            self.steps_between_checks and self.is_worth_steps
        )

    def request(self, offers: Offers) -> RoundRequest:
        progress = self.progress
        if progress.candidate:
            return self._for_step("check", {node: it for node, it in offers.items() if self.judges(node)})
        if progress.stage == "rest":
            unmeasured = self._unmeasured(offers)
            return RoundRequest("check", unmeasured) if unmeasured else RoundRequest(None, {})
        request = self._for_step(progress.stage, {node: it for node, it in offers.items() if self.teaches(node)})
        if self.is_spent and not self.is_small and (unused := self.unused(offers, progress.stage)):
            # Selection might take many rounds to reach them, and the course lasts only for their sake.
            others = self.completing(unused, self.able(request.offers, progress.stage), request.lacking)
            return request._replace(
                offers={node: offers[node] for node in (*unused, *others) if node in request.offers}
            )
        if not request.waiting_for and self._is_over(offers) and (awaited := self._awaited_turns()):
            return RoundRequest(progress.stage, {}, waiting_for=f"the next offer of {listed(awaited)}")
        return request

    def before_round(self, offers: Offers) -> Step | GlobalState | None:
        progress = self.progress
        if progress.candidate or progress.due or not progress.adopted:
            return None
        if progress.stage == "rest":
            return progress.begin(self.usual_stage) if self.unused(offers, self.usual_stage) else None
        return Step("rest") if self._is_over(offers) and not self._awaited_turns() else None

    def judges(self, node: str) -> bool:
        """Whether a node validates the candidate. A private one can do so only a few times, so not between steps."""
        budget = self.roster.members[node].privacy
        is_sparing = budget and (self.progress.steps or budget.checks_left <= KEPT_CHECKS or budget.is_lost)
        return not (is_sparing or self.roster.is_left_out(node))

    def teaches(self, node: str) -> bool:
        return bool(self.holds(node)) and not self.roster.is_left_out(node)

    def teachers(self) -> list[str]:
        """The nodes whose data the model has learnt from."""
        return [node for node, member in self.roster.members.items() if member.has_trained and self.teaches(node)]

    def unused(self, offers: Offers, work: Work) -> list[str]:
        """The nodes that can work now, and whose data has been in fewer steps than it deserves."""
        if self.trial.selection.rule not in ("rotation", "all"):  # another rule may never choose them
            return []
        if not self.is_worth_steps:
            return []
        members, floor_share = self.roster.members, self.trial.selection.floor_share
        share = 1 if self.is_small else selection.bounds(self.trial.selection, len(members))[0] / len(members)
        deserved = min(self.full_turn, max(1, math.floor(share * self.full_turn)))
        behind = {node: offer for node, offer in offers.items() if members[node].steps < deserved}
        return [
            node
            for node, offer in self.able(behind, work).items()
            if self.teaches(node) and self._is_reliable(node)
            if offer.margin_j - (offer.cost_j or 0.0) >= floor_share * members[node].initial_j or not floor_share
        ]

    def lacking(self, work: Work) -> set[str]:
        """Training without a class teaches a model to forget it. A holder's last update will do in its place."""
        if work != "train":
            return set()
        present = {pending.node for pending in self.roster.waiting(work).values()} | self.progress.last_updates.keys()
        wanted = self.classes(node for node in self.teachers() if node not in self.roster.retired)
        return wanted - self.classes(present & self.roster.members.keys())

    def absent(self, heard: Collection[str], offers: Offers) -> list[str]:
        """In a large fleet the invited speak for all who are awake."""
        away = [node for node in self.teachers() if node not in heard]
        awake = {node for node, offer in offers.items() if offer.margin_j > 0 and not offer.privacy}
        return away if self.is_small else [node for node in away if node not in awake]

    def _is_over(self, offers: Offers) -> bool:
        just_checked = self.progress.steps % max(1, self.steps_between_checks) == 0
        return self.is_spent and just_checked and not self.unused(offers, self.progress.stage)

    def _awaited_turns(self) -> list[str]:
        """A node that selection has yet to reach may have just validated, and so have no offer standing."""
        return [] if self.is_small else self.unused(self.expected, self.progress.stage)

    def _for_step(self, work: Work, offers: Offers) -> RoundRequest:
        heard = {pending.node for pending in self.roster.waiting(work).values()}
        if heard and (lacking := self.lacking(work)):
            useful = {
                node: it
                for node, it in offers.items()
                if node not in heard and not lacking.isdisjoint(self.holds(node))
            }
            return RoundRequest(work, useful, frozenset(lacking), f"a node that can work and holds: {listed(lacking)}")
        return RoundRequest(work, offers, frozenset(self.classes(self.teachers())))

    def _unmeasured(self, offers: Offers) -> Offers:
        adopted, counts = self.progress.adopted, self.roster.counts

        def is_due(node: str) -> bool:
            if not (row := counts.get(node)) or (adopted and row.model != adopted.weights.model):
                return True
            return bool(self.roster.members[node].fault) and self.now_s - row.at_s >= RECHECK_S

        due = {node: offer for node, offer in offers.items() if adopted and is_due(node) and self._is_reliable(node)}
        return self.able(due, "check")

    def _is_reliable(self, node: str) -> bool:
        """A node whose work keeps coming to nothing must not keep the whole fleet spending."""
        member = self.roster.members[node]
        pause_s = DAY_S * 2 ** min(member.misses - FREE_TRIES, 6)
        if not member.refusal:  # it may only have had a spell of bad weather
            pause_s = min(pause_s, LONGEST_PAUSE_S)
        return member.misses < FREE_TRIES or self.now_s - member.missed_s >= pause_s


def listed(classes: Collection[str]) -> str:
    return some(name[:80] for name in sorted(classes))
