"""What the next round asks for, and of whom.

The papers' course is training in every round. The staged one goes from statistics to a trained head to fine-tuning,
validates each model before it is adopted, and rests when validation stops improving. Its steps wait until the nodes
that have answered hold every class between them, because a step without a class teaches the model to forget it.
When a class is long overdue, only what cannot do that goes on: see `lacking` and `holding_up_tuning`.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from sunfed.config import thresholds
from sunfed.protocol.jobs import ModelCard, Route, Slot, Work
from sunfed.protocol.messages import Offer, Routes
from sunfed.units import WH_J
from sunfed_coordinator.selection import SMALL_FLEET
from sunfed_coordinator.state.progress import GlobalState, ModelRecord
from sunfed_coordinator.state.roster import Roster
from sunfed_coordinator.state.trial import Trial
from sunfed_coordinator.state.versions import Version

RESTING = "the model has stopped improving, and waits for new data"
NEW_DATA = 1.1  # growth that wakes a resting course
# The share of its errors that fine-tuning is expected to take from a model, before it has been tried.
TUNING_GAIN = 0.09
HEAD_STEPS = 250  # that a new generation is expected to need
VALIDATION_SAMPLES = 1000  # enough that more nodes need not be asked
MAX_WAKINGS = 3  # so that a node whose training always fails cannot keep the fleet spending


class RoundRequest(NamedTuple):
    work: Work | None
    offers: dict[str, Offer]  # of the nodes whose work would be of use
    lacking: set[str]  # classes that the step still waits for

    def shortfall(self, offers: int) -> str:
        """Say why nobody was invited."""
        if not self.work:
            return RESTING
        if self.lacking:
            names = ", ".join(name[:80] for name in sorted(self.lacking)[:5]) + ", ..." * (len(self.lacking) > 5)
            return f"waiting for a node that can work and that holds: {names}"
        if self.work == "statistics" and not self.offers:
            least, in_class = thresholds.MIN_UPLOAD_SAMPLES, thresholds.MIN_CLASS_SAMPLES
            return f"waiting for a node with {least} training samples to report, in classes of {in_class} or more"
        return f"none of the {offers} nodes that offered was eligible"


def can(offer: Offer, work: Work) -> bool:
    return offer.cost_j is not None if work == "train" else min(offer.margin_j, offer.samples, offer.spare_bytes) > 0


def able_to(offers: Mapping[str, Offer], work: Work) -> dict[str, Offer]:
    return {node: offer for node, offer in offers.items() if can(offer, work)}


class Course(NamedTuple):
    trial: Trial
    card: ModelCard
    progress: GlobalState
    roster: Roster

    @property
    def staged(self) -> bool:
        return self.trial.recipe.course == "staged"

    def call(self, offers: dict[str, Offer]) -> RoundRequest:
        progress = self.progress
        if not self.staged:
            return RoundRequest("train", offers, set())
        if self.card.split_head and progress.stage != "train":
            owing = {node: offer for node, offer in offers.items() if self._owes_statistics(node, offer)}
            if not progress.head:  # a new generation gets none until it has every class of the adopted one
                served = self.roster.classes.keys() & (progress.adopted.weights.classes if progress.adopted else ())
                return RoundRequest("statistics", owing, served - self._classes(self.roster.members))
            if able_to(owing, "statistics"):
                return RoundRequest("statistics", owing, set())
            # Training the head would be wasted while a node has yet to bring its first statistics of a new class.
            newcomers = (self.roster.holdings[node].classes for node in owing if not self.holds(node))
            coming = set().union(*newcomers) - set(progress.head.classes) - self.roster.waits.overdue
            if coming and progress.stage == "head" and not progress.candidate:
                return RoundRequest("statistics", owing, coming)
        work: Work | None = "check" if progress.candidate else None if progress.stage == "rest" else progress.stage
        if not work:
            return RoundRequest(None, {}, set())
        heard, lacking = {pending.node for pending in self.roster.waiting(work).values()}, self.unheard(work)
        useful = [node for node in offers if node not in heard and self.holds(node)]
        if heard:
            useful = self._adding_to(heard, useful)
        return RoundRequest(work, {node: offers[node] for node in useful}, lacking)

    def holds(self, node: str) -> Collection[str]:
        holding = self.roster.holdings[node]
        return holding.counted if self.card.split_head else holding.classes

    def lacking(self, work: Work) -> set[str]:
        """The classes that a step waits for. Statistics stand in to validate a head, but never to train one."""
        unheard, progress = self.unheard(work), self.progress
        if work == "check" and self.roster.waits.overdue and progress.is_one_generation():
            return unheard - self.roster.waits.overdue
        return unheard

    def holding_up_tuning(self) -> tuple[str, ...]:
        """The overdue classes for which fine-tuning is given up, since no statistics are taken while it lasts."""
        overdue = self.roster.waits.overdue
        tuning = self.card.split_head and self.progress.stage == "train"
        return tuple(sorted(overdue & self.unheard("train"))) if overdue and tuning else ()

    def unheard(self, work: Work) -> set[str]:
        """The classes that the model has learnt and that no stored update of this kind speaks for."""
        if not self.staged or work == "statistics":
            return set()
        members = self.roster.members.items()
        teachers = (node for node, member in members if member.has_trained or self.card.split_head)
        return self._classes(teachers) - self._classes(pending.node for pending in self.roster.waiting(work).values())

    def validators(self, offers: Mapping[str, Offer], least: int) -> list[str]:
        """The fewest nodes whose validation data is enough."""
        chosen: list[str] = []
        samples = 0.0
        for node in sorted(offers, key=lambda node: -offers[node].samples):
            if len(chosen) >= least and samples >= VALIDATION_SAMPLES:
                break
            chosen.append(node)
            samples += offers[node].samples * self.trial.course.validation_share
        return chosen

    def completing(self, chosen: Collection[str], others: Iterable[str], lacking: set[str]) -> list[str]:
        """Those of `others`, in their order, that bring a class which `chosen` lack."""
        lacking, added = lacking - self._classes(chosen), []
        for node in others:
            if not lacking.isdisjoint(self.holds(node)):
                lacking = lacking.difference(self.holds(node))
                added.append(node)
        return added

    def routes(self, work: Work | None, held: Collection[str]) -> Routes:
        progress, versions = self.progress, dict[Slot, Version | None]()
        match work:
            case "train":
                versions = {"trained": progress.trained}
                if self.card.split_head and progress.adopted:
                    versions["head"] = progress.adopted.weights
            case "statistics" | "head":
                versions = {"backbone": progress.backbone, "head": progress.head if work == "head" else None}
            case "check" if progress.candidate:
                versions = {"backbone": progress.candidate.backbone, "candidate": progress.candidate.weights}
        if work in ("check", None) and progress.adopted:
            versions |= {"adopted-backbone": progress.adopted.backbone, "adopted": progress.adopted.weights}
        return {slot: version.route(held) for slot, version in versions.items() if version}

    def overhead_j(self, work: Work, offer: Offer) -> float:
        return offer.features.pass_j / thresholds.TUNING_EXCHANGES if work == "train" and offer.features else 0.0

    def awakened(self, offers: Mapping[str, Offer]) -> GlobalState | None:
        """Say how a resting course goes on, if there is a reason to."""
        progress, samples, adopted = self.progress, self.roster.samples(), self.progress.adopted
        if progress.stage != "rest" or progress.candidate or progress.due or not adopted:
            return None
        if not self.card.split_head:
            grown = samples >= NEW_DATA * progress.settled_samples
            new_class = not self.roster.classes.keys() <= set(adopted.weights.classes)
            wakes = grown or (new_class and samples != progress.settled_samples) or self.newcomers(offers)
            return progress.begin("train") if wakes else None
        # The first node to wake must not spend the fleet's fine-tuning on its own classes.
        counted = sum(member.samples for node, member in self.roster.members.items() if self.holds(node))
        if 2 * counted > samples and counted >= 2 * progress.tuned_samples and self._worth_tuning(adopted, offers):
            return progress.begin("train", trained=adopted.backbone, tuned_samples=counted)
        return None

    def newcomers(self, offers: Mapping[str, Offer]) -> list[str]:
        """The nodes that could train now and never have, as when they sleep while the others are awake."""
        members = self.roster.members
        fresh = [node for node in able_to(offers, "train") if not members[node].has_trained]
        if self.card.split_head or not fresh:
            return []
        teachers = (node for node, member in members.items() if member.has_trained)
        return self._adding_to(teachers, (node for node in fresh if members[node].wakings < MAX_WAKINGS))

    def _adding_to(self, heard: Iterable[str], others: Iterable[str]) -> list[str]:
        """In a small fleet each of `others` adds something; in a large one, those with a class that `heard` lack."""
        if len(self.roster.members) <= SMALL_FLEET:
            return list(others)
        classes = self._classes(heard)
        return [node for node in others if not classes.issuperset(self.holds(node))]

    def _worth_tuning(self, adopted: ModelRecord, offers: Mapping[str, Offer]) -> bool:
        """Weigh the expected gain against all that a new generation costs: training, new features and a new head."""
        able = {node: offer for node, offer in able_to(offers, "train").items() if self.holds(node)}
        if not (adopted.score and able) or not self._classes(self.roster.members) <= self._classes(able):
            return False
        gain, settings = TUNING_GAIN * (1 - adopted.score.validation), self.trial.course
        passes_j = [offer.features.pass_j for offer in able.values() if offer.features]
        node_j = (thresholds.TUNING_EXCHANGES * sum(o.cost_j or 0.0 for o in able.values()) + sum(passes_j)) / len(able)
        width, least_values = self.card.features, min(size.values for size in self.card.sizes)
        values = thresholds.TUNING_EXCHANGES * least_values + HEAD_STEPS * thresholds.HEAD_WIDTH * width
        need_bytes = 2 * values * (1 if True in self.trial.recipe.int8 else 4) + 2 * width**2
        return (
            gain >= settings.min_gain
            and node_j * len(self.roster.members) <= 100 * gain * settings.point_wh * WH_J
            and need_bytes <= min(offer.spare_bytes for offer in able.values())
        )

    def _owes_statistics(self, node: str, offer: Offer) -> bool:
        features, generation = offer.features, self.progress.subject("statistics")
        if not features or features.generation != generation:
            return bool(features and features.releasable)
        known = (None, self.roster.holdings[node].statistics, self.roster.members[node].refused_statistics)
        return features.backlog > 0 or features.statistics not in known

    def _classes(self, nodes: Iterable[str]) -> set[str]:
        return set().union(*map(self.holds, nodes))


def route_bytes(routes: Iterable[Route]) -> int:
    return sum(blob.size_bytes for blob in {blob for route in routes for blob in route.blobs})
