"""The kinds of work. Stored updates go into the model in this order."""

from sunfed.protocol.model_card import Work
from sunfed_coordinator.rounds.work.base import WorkKind
from sunfed_coordinator.rounds.work.check import Check
from sunfed_coordinator.rounds.work.head import Head
from sunfed_coordinator.rounds.work.statistics import Statistics
from sunfed_coordinator.rounds.work.train import Train

WORK: dict[Work, WorkKind] = {"statistics": Statistics(), "check": Check(), "head": Head(), "train": Train()}
