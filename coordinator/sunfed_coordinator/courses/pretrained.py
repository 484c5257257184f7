"""The staged course for a pretrained backbone: statistics, then a trained head, then perhaps fine-tuning.

Fine-tuning makes a new generation of the backbone, which needs statistics and a head of its own. The old generation
serves until the new one wins on validation data.
"""

from collections.abc import Collection

from sunfed.config import thresholds
from sunfed.protocol.messages import Offer
from sunfed.units import DAY_S, WH_J
from sunfed_coordinator.courses.base import Offers, RoundRequest, Step
from sunfed_coordinator.courses.staged import StagedCourse, listed
from sunfed_coordinator.state.progress import GlobalState, Stage

# The share of its errors that fine-tuning is expected to take from a model, before it has been tried.
TUNING_GAIN = 0.09
HEAD_STEPS = 250  # that a new generation is expected to need
LONGEST_WAIT_S = 2 * DAY_S  # for a site that fine-tuning or a new generation needs; a dull day is shorter
ENOUGH_SAMPLES = 0.95  # the share of the fleet's data that speaks for all of it


class PretrainedCourse(StagedCourse):
    @property
    def usual_stage(self) -> Stage:
        return "head"

    @property
    def steps_between_checks(self) -> int:
        return self.trial.course.head_steps

    def holds(self, node: str) -> Collection[str]:
        return self.roster.holdings[node].counted

    def teachers(self) -> list[str]:
        return [node for node in self.roster.members if self.teaches(node)]

    def request(self, offers: Offers) -> RoundRequest:
        progress = self.progress
        if progress.stage == "train":
            return super().request(offers)
        owing = {node: offer for node, offer in offers.items() if self._owes_statistics(node, offer)}
        if self.able(owing, "statistics"):
            return RoundRequest("statistics", owing)
        if awaited := self._awaited_statistics():
            return RoundRequest(
                "statistics", owing, waiting_for=f"the new backbone's statistics from {listed(awaited)}"
            )
        if not progress.head:
            least, in_class = thresholds.MIN_UPLOAD_SAMPLES, thresholds.MIN_CLASS_SAMPLES
            wanted = f"a node with {least} training samples to report, in classes of {in_class} or more"
            return RoundRequest("statistics", owing, waiting_for="" if owing else wanted)
        return super().request(offers)

    def before_round(self, offers: Offers) -> Step | GlobalState | None:
        progress = self.progress
        if progress.stage == "train":
            overdue = self.stage_age_s >= LONGEST_WAIT_S and self.lacking("train")
            return (
                Step("rest", f"fine-tuning was given up: no node could train on {listed(overdue)}") if overdue else None
            )
        if awaited := self._awaited_statistics():
            overdue_note = f"the new backbone was given up: no statistics came from {listed(awaited)}"
            return Step("rest", overdue_note) if self.stage_age_s >= LONGEST_WAIT_S else None
        if self.able({node: it for node, it in offers.items() if self._owes_statistics(node, it)}, "statistics"):
            return None
        if (
            (following := super().before_round(offers))
            or progress.stage != "rest"
            or progress.candidate
            or progress.due
        ):
            return following
        return self._fine_tuning(offers)

    def can_nominate(self) -> bool:
        return not self._awaited_statistics()

    def _awaited_statistics(self) -> list[str]:
        """A new generation must not be judged without the sites that the adopted one has learnt from."""
        adopted, holdings = self.progress.adopted, self.roster.holdings
        if not (adopted and adopted.backbone) or self.progress.generation_is_adopted:
            return []
        earlier = [node for node in self.roster.members if holdings[node].earlier and not self.roster.is_left_out(node)]
        present = [node for node in earlier if holdings[node].statistics]
        covered = set().union(*(holdings[node].classes for node in present))
        served = self.roster.classes.keys() & set(adopted.weights.classes)
        if served <= covered and self._weight(present) >= ENOUGH_SAMPLES * self._weight(earlier):
            return []
        return [node for node in earlier if node not in present]

    def _fine_tuning(self, offers: Offers) -> GlobalState | None:
        progress, teachers = self.progress, self.teachers()
        counted, able = (
            self._weight(teachers),
            self.able({node: offers[node] for node in teachers if node in offers}, "train"),
        )
        has_grown = counted >= 2 * progress.tuned_samples or len(teachers) > 1.2 * progress.tuned_sites > 0
        all_present = self._weight(able) >= ENOUGH_SAMPLES * counted and self.classes(teachers) <= self.classes(able)
        # The first nodes to wake must not spend the fleet's fine-tuning on their own sites.
        silent = [
            node
            for node in self.roster.members
            if not self.roster.holdings[node].statistics
            and self.roster.members[node].samples >= thresholds.MIN_UPLOAD_SAMPLES
            and node not in self.roster.retired
        ]
        all_heard = self._weight(silent) <= (1 - ENOUGH_SAMPLES) * counted or self.stage_age_s >= LONGEST_WAIT_S
        if not (progress.adopted and able and has_grown and all_present and all_heard and self._worth_tuning(able)):
            return None
        return progress.begin(
            "train",
            trained=progress.adopted.backbone,
            tuned_samples=counted,
            tuned_sites=len(teachers),
            last_updates={},
        )

    def _worth_tuning(self, able: Offers) -> bool:
        """Weigh the expected gain against all that a new generation costs: training, new features and a new head."""
        score, settings = self.progress.adopted.score if self.progress.adopted else None, self.trial.course
        if not score or score.validation is None:
            return False
        gain = TUNING_GAIN * (1 - score.validation)
        passes_j = [offer.features.pass_j for offer in able.values() if offer.features]
        node_j = (thresholds.TUNING_EXCHANGES * sum(o.cost_j or 0.0 for o in able.values()) + sum(passes_j)) / len(able)
        width, least_values = self.card.features, min(size.values for size in self.card.sizes)
        values = thresholds.TUNING_EXCHANGES * least_values + HEAD_STEPS * thresholds.HEAD_WIDTH * width
        need_bytes = 2 * values * (1 if True in self.trial.recipe.int8 else 4)
        return (
            gain >= settings.min_gain
            and node_j * len(self.roster.members) <= 100 * gain * settings.point_wh * WH_J
            and need_bytes <= min(offer.spare_bytes for offer in able.values())
        )

    def _owes_statistics(self, node: str, offer: Offer) -> bool:
        features = offer.features
        if not features or features.generation != self.progress.generation:
            return bool(features and features.releasable)
        known = (None, self.roster.holdings[node].statistics, self.roster.members[node].refused_statistics)
        return features.backlog > 0 or features.statistics not in known

    def _weight(self, nodes: Collection[str]) -> int:
        return sum(map(self.roster.weight, nodes))
