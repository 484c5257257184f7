"""Decides when the coordinator's own pictures are read, and what a change in them means for the model."""

import math
from collections.abc import Callable

from sunfed.protocol.events import Action, Save
from sunfed.protocol.jobs import Failed, Labels, LabelsRead, ReadLabels
from sunfed.records import digest_of
from sunfed_coordinator.courses.base import Course
from sunfed_coordinator.state import scores
from sunfed_coordinator.state.desk import GUESSES_KEY, Guesses, Listing
from sunfed_coordinator.state.progress import GlobalState
from sunfed_coordinator.state.roster import Roster

RETRY_S = 300.0
# A larger folder may be the very dataset that nodes share out. Reading it would take long, so a node is heard first.
SEED_PICTURES = 1000


class DeskLabels:
    def __init__(self, roster: Roster, act: Callable[[Action], None]) -> None:
        self._roster, self._act = roster, act
        self._listing: Listing | None = None
        self._reading = self._failed = ""
        self.retry_at_s = math.inf

    def note(self, listing: Listing) -> None:
        self._listing = listing
        self._roster.amend_desk(waiting=listing.waiting)

    def withdrawal(self, course: Course) -> GlobalState | None:
        """Return the state to go on from, if labels that count must count no longer."""
        if not self._listing:
            return None
        unused = self._why_unused(course)
        self._roster.amend_desk(unused=unused if self._listing.labelled and course.trial.course.desk_labels else "")
        if not (unused and self._roster.desk.labels.generation):
            return None
        self._roster.amend_desk(read_for="")
        return self._with(Labels(), course)

    def job(self, course: Course) -> ReadLabels | None:
        listing, desk, progress = self._listing, self._roster.desk, course.progress
        if not (listing and progress.backbone) or self._why_unused(course):
            return None
        if not (listing.labelled or listing.waiting or desk.labels.generation):
            return None
        adopted, classes = progress.adopted.parts() if progress.adopted else (), course.trial.classes
        self._reading = digest_of(repr((listing.stamp, progress.generation, adopted, classes)).encode())
        if self._reading == desk.read_for or (self._reading == self._failed and course.now_s < self.retry_at_s):
            return None
        backbone = progress.backbone.held()
        return ReadLabels(card=course.card, backbone=backbone, adopted=adopted, classes=classes, before=desk.labels)

    def collect(self, result: LabelsRead | Failed, course: Course) -> GlobalState | None:
        """Return the state to go on from, if it has changed. The fleet goes on learning while the folder is away."""
        if isinstance(result, Failed):
            self._failed, self.retry_at_s = self._reading, course.now_s + RETRY_S
            self._roster.amend_desk(fault=result.reason, read_for="")  # it may come back just as it was
            return None
        self.retry_at_s = math.inf
        self._roster.amend_desk(read_for=self._reading, fault="")
        self._act(Save(GUESSES_KEY, Guesses(by_file=result.guesses)))
        return self._with(result.labels, course)

    def _with(self, labels: Labels, course: Course) -> GlobalState:
        before, progress = self._roster.desk.labels, course.progress
        self._roster.amend_desk(labels=labels)
        if labels.statistics != before.statistics:
            # A person's labels are the truth, so they need not win on the nodes' validation data.
            progress = progress.changed(solved=False, forced=progress.forced or labels.content != before.content)
            if progress.stage == "rest" and progress.head and not labels.by_class.keys() <= set(progress.head.classes):
                progress = progress.begin("head")  # a hidden layer must make room for a new class
        if adopted := progress.adopted:
            progress = progress.changed(adopted=adopted.changed(score=scores.as_score(self._roster, adopted)))
        return progress

    def _why_unused(self, course: Course) -> str:
        assert self._listing
        if not course.trial.course.desk_labels:
            return "course.desk_labels is false"
        if not course.card.split_head:
            return 'only a pretrained model under method = "sunfed" learns from them'
        if self._listing.labelled > SEED_PICTURES and not any(
            member.samples or member.serves for member in self._roster.members.values()
        ):
            return "" if self._roster.desk.labels.generation else "they are many, and wait for the first node"
        if self._roster.has_shards:
            return "nodes hold shards of one dataset, which they may be a part of"
        return ""
