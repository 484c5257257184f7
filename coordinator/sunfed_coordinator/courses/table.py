"""The courses, under the names that `ModelCard.course` gives."""

from sunfed_coordinator.courses.base import Course
from sunfed_coordinator.courses.pretrained import PretrainedCourse
from sunfed_coordinator.courses.scratch import ScratchCourse

COURSES: dict[str, type[Course]] = {"fedavg": Course, "scratch": ScratchCourse, "pretrained": PretrainedCourse}
