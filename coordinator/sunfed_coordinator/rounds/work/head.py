"""A step of the head's hidden layer. Stand-in features, drawn from their statistics, speak for absent nodes."""

from collections.abc import Collection, Mapping

from sunfed.protocol.model_card import Slot
from sunfed_coordinator.courses.base import Course, Offers
from sunfed_coordinator.rounds.work.base import WorkKind, stored_statistics
from sunfed_coordinator.state.progress import ClientUpdate
from sunfed_coordinator.state.versions import Version


class Head(WorkKind):
    IS_QUICK = IS_STEP = True

    def models(self, course: Course) -> Mapping[Slot, Version | None]:
        return {"backbone": course.progress.backbone, "head": course.progress.head}

    def others(self, course: Course, heard: Collection[str], offers: Offers) -> list[ClientUpdate]:
        away = set(course.absent(heard, offers))
        teachers = [node for node in course.roster.members if node not in heard]
        return stored_statistics(
            course, away.union(course.completing([*heard, *away], teachers, course.classes(teachers)))
        )
