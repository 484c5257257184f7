"""The staged course for a pretrained backbone: statistics, then perhaps fine-tuning, then a trained head.

Fine-tuning makes a new generation of the backbone, which needs statistics and a head of its own. The old generation
serves until the new one wins on validation data.
"""

from collections.abc import Collection
from statistics import fmean

from sunfed.config import thresholds
from sunfed.protocol.messages import Offer
from sunfed.protocol.model_card import BITS
from sunfed.units import DAY_S, WH_J
from sunfed_coordinator.courses import tuning
from sunfed_coordinator.courses.base import Offers, RoundRequest, Step
from sunfed_coordinator.courses.staged import StagedCourse, listed
from sunfed_coordinator.state import scores
from sunfed_coordinator.state.progress import GlobalState, Stage, TuningTrial

# The share of its errors that fine-tuning is expected to take from a model, before it has been tried.
# It took 15% from a model with 77% accuracy, and nothing from one with 89%.
TUNING_GAIN = 0.08
HEAD_GAIN = 0.1  # likewise, for a hidden layer
LONGEST_WAIT_S = 2 * DAY_S  # for a site that fine-tuning or a new generation needs; a dull day is shorter
MARGIN = 1.5  # on the bytes of a block, for the statistics and checks that follow it
ENOUGH_SAMPLES = 0.95  # the share of the fleet's data that speaks for all of it


class PretrainedCourse(StagedCourse):
    @property
    def usual_stage(self) -> Stage:
        return "head"

    @property
    def steps_between_checks(self) -> int:
        return self.trial.course.head_steps

    @property
    def is_worth_steps(self) -> bool:
        """Fine-tuning may leave the head too few errors to repay the bytes of even a shortest turn."""
        progress = self.progress
        if progress.stage == "train" or not (progress.tuned_samples and progress.adopted and self.is_small):
            return True
        bits = BITS[self.card.precision(True in self.trial.recipe.int8)]
        turn_mb = 2 * self.full_turn * thresholds.HEAD_WIDTH * self.card.features * bits / 8e6
        return turn_mb <= 100 * HEAD_GAIN * (1 - progress.adopted.validation) * self.trial.course.point_mb

    def holds(self, node: str) -> Collection[str]:
        return self.roster.holdings[node].counted

    def teachers(self) -> list[str]:
        return [node for node in self.roster.members if self.teaches(node)]

    def _trainers(self) -> list[str]:
        return [node for node in self.teachers() if not self.roster.is_private(node)]

    def request(self, offers: Offers) -> RoundRequest:
        progress = self.progress
        if progress.stage == "train":
            return super().request(offers)
        owing = self._owing(offers)
        if self.able(owing, "statistics"):
            return RoundRequest("statistics", owing)
        if awaited := self._awaited_statistics():
            return RoundRequest(
                "statistics", owing, waiting_for=f"the new backbone's statistics from {listed(awaited)}"
            )
        if not progress.head:
            least, in_class = thresholds.MIN_UPLOAD_SAMPLES, thresholds.MIN_CLASS_SAMPLES
            wanted = f"a node with {least} training samples to report, in classes of {in_class} or more"
            wanted += ", or a few pictures of each class in the coordinator's task.data/train"
            return RoundRequest("statistics", owing, waiting_for="" if owing else wanted)
        return super().request(offers)

    def before_round(self, offers: Offers) -> Step | GlobalState | None:
        progress = self.progress
        if progress.stage == "train":
            note = "fine-tuning was given up, since the nodes that it needs could not train"
            return Step("give up", note) if self.idle_s >= LONGEST_WAIT_S else None
        if awaited := self._awaited_statistics():
            note = f"the new backbone was given up: no statistics came from {listed(awaited)}"
            is_hopeless = self.stage_age_s >= LONGEST_WAIT_S or self.roster.retired.issuperset(awaited)
            return Step("give up", note) if is_hopeless else None
        if progress.candidate and progress.generation_is_new:  # the desk's labels wait for this verdict
            is_hopeless = self.idle_s >= LONGEST_WAIT_S or not self._has_validation_data()
            return Step("give up", "the new backbone was given up: no node validated it") if is_hopeless else None
        if progress.candidate and progress.adopted and not self._has_validation_data():
            is_adopted = progress.candidate.weights.model == progress.adopted.weights.model
            return (
                progress.changed(candidate=None)
                if is_adopted
                else progress.changed(candidate=None, due=True, forced=True)
            )
        is_unsettled = progress.candidate or progress.due or not (progress.adopted and progress.head)
        if is_unsettled or self.able(self._owing(offers), "statistics"):
            return None
        if not self._trainers():  # the statistics of the desk and of private nodes say all that they have to say
            return None if progress.stage == "rest" else Step("rest")
        if (trial := progress.tuning) and (step := self._next_block(trial, offers)):
            return step
        if not progress.generation_is_adopted and not progress.steps and progress.lead is not None:
            return Step("rest")
        if not trial and progress.steps % max(1, self.steps_between_checks) == 0 and self._should_tune(offers):
            counted = self._weight(teachers := self.teachers())
            return progress.changed(tuning=TuningTrial(), tuned_samples=counted, tuned_sites=len(teachers))
        return super().before_round(offers)

    def can_nominate(self) -> bool:
        return not self._awaited_statistics()

    def _has_validation_data(self) -> bool:
        holders = (node for node, it in self.roster.members.items() if it.samples >= thresholds.MIN_CLASS_SAMPLES)
        return any(self.judges(node) or not self.roster.is_private(node) for node in holders)

    def _awaited_statistics(self) -> list[str]:
        """A new generation must not be judged without the sites that the adopted one has learnt from."""
        adopted, holdings = self.progress.adopted, self.roster.holdings
        if not (adopted and self.progress.generation_is_new):
            return []
        earlier = [node for node in self.roster.members if holdings[node].earlier and not self.roster.is_left_out(node)]
        earlier = [node for node in earlier if not self.roster.is_private(node)]  # their samples have paid already
        present = [node for node in earlier if holdings[node].statistics]
        covered = set().union(*(holdings[node].classes for node in present))
        served = self.roster.classes.keys() & set(adopted.weights.classes)
        if served <= covered and self._weight(present) >= ENOUGH_SAMPLES * self._weight(earlier):
            return []
        return [node for node in earlier if not holdings[node].statistics]

    def _next_block(self, trial: TuningTrial, offers: Offers) -> Step | GlobalState | None:
        if trial.judged:
            return self.progress.changed(
                tuning=tuning.following(trial, trial.gained and self.progress.generation_is_adopted)
            )
        if not self.progress.generation_is_adopted:
            return Step("rest")
        # A block that is cut short is lost, so it waits for sun and for bytes. The head trains meanwhile.
        return Step("tune", needs_statistics=True) if self._speak_for_all(self._able_to_tune(trial, offers)) else None

    def _speak_for_all(self, nodes: Collection[str]) -> bool:
        has_the_samples = self._weight(nodes) >= ENOUGH_SAMPLES * self._weight(self._trainers())
        return has_the_samples and self.classes(self.teachers()) <= self.classes(nodes)

    def _able_to_tune(self, trial: TuningTrial, offers: Offers) -> Offers:
        precision = self.card.precision(True in self.trial.recipe.int8)
        step_bytes = 2 * tuning.SETTINGS[trial.setting].share * self.card.sizes[0].values * BITS[precision] / 8
        block_bytes = MARGIN * tuning.steps(trial) * step_bytes
        able = self.able(offers, "train")
        return {
            node: offer for node, offer in able.items() if self.teaches(node) and offer.bytes_for_steps >= block_bytes
        }

    def _should_tune(self, offers: Offers) -> bool:
        progress, roster, teachers = self.progress, self.roster, self.teachers()
        counted = self._weight(teachers)
        has_grown = counted >= 2 * progress.tuned_samples or len(teachers) > 1.2 * progress.tuned_sites > 0
        if not (has_grown and progress.generation_is_adopted and (able := self._able_to_tune(TuningTrial(), offers))):
            return False
        # The first nodes to wake must not spend the fleet's fine-tuning on their own sites.
        silent = [
            node
            for node in roster.members.keys() - roster.retired
            if not (roster.holdings[node].statistics or roster.is_private(node))
        ]
        awaited = self._weight(
            [node for node in silent if roster.members[node].samples >= thresholds.MIN_UPLOAD_SAMPLES]
        )
        all_heard = len(roster.members) >= self.trial.round.first_nodes and awaited <= (1 - ENOUGH_SAMPLES) * counted
        is_due = all_heard or self.stage_age_s >= LONGEST_WAIT_S
        return self._speak_for_all(able) and is_due and self._is_worth_a_trial(able)

    def _is_worth_a_trial(self, able: Offers) -> bool:
        """Weigh the gain that may be expected against a first block and its new generation, in joules."""
        adopted, settings = self.progress.adopted, self.trial.course
        by_class = scores.measure(self.roster, adopted, by_site=False).by_class if adopted else {}
        # No backbone helps with a class that the head has not been taught.
        taught = self.classes(able)
        recalls = [it.value for name, it in by_class.items() if it.value is not None and name in taught]
        gain = TUNING_GAIN * (1 - fmean(recalls)) if recalls else 0.0
        passes_j = sum(offer.features.pass_j for offer in able.values() if offer.features)
        node_j = (tuning.TRIAL_STEPS * sum(offer.cost_j or 0.0 for offer in able.values()) + passes_j) / len(able)
        is_cheap = node_j * len(self.roster.members) <= 100 * gain * settings.point_wh * WH_J
        return gain > 0 and gain >= settings.min_gain and is_cheap

    def _owing(self, offers: Offers) -> Offers:
        return {node: offer for node, offer in offers.items() if self._owes_statistics(node, offer)}

    def _owes_statistics(self, node: str, offer: Offer) -> bool:
        features = offer.features
        if offer.privacy and self.progress.generation_is_new:  # it can pay only once, and this backbone may not last
            return False
        if not features or features.generation != self.progress.generation:
            return bool(features and features.releasable)
        known = (None, self.roster.holdings[node].statistics, self.roster.members[node].refused_statistics)
        return features.backlog > 0 or features.statistics not in known

    def _weight(self, nodes: Collection[str]) -> int:
        return sum(map(self.roster.weight, nodes))
