"""The staged course for a model that is not pretrained: all its weights train, between validations."""

from sunfed_coordinator.courses.base import Course, Offers, Step
from sunfed_coordinator.courses.staged import StagedCourse
from sunfed_coordinator.state.progress import GlobalState, Stage


class ScratchCourse(StagedCourse):
    @property
    def usual_stage(self) -> Stage:
        return "train"

    @property
    def steps_between_checks(self) -> int:
        return self.trial.course.train_steps

    def before_round(self, offers: Offers) -> Step | GlobalState | None:
        return Course.before_round(self, offers) or super().before_round(offers)
