"""Does the emulated machines' jobs for real. Training jobs that end together are done as one batch."""

from collections.abc import Callable
from functools import partial

from sunfed.blobs import Blobs
from sunfed.errors import InputError
from sunfed.jobs import Failed, Train, attempt
from sunfed.learning.schedule import Stop
from sunfed.learning.trainer import Trainer
from sunfed.records import Record
from sunfed.task import Shard, Workbench
from sunfed_coordinator.jobs import run_job
from sunfed_emulator.clock import VirtualClock

Deliver = Callable[[Record], None]


class Workroom:
    def __init__(self, bench: Workbench, blobs: Blobs, clock: VirtualClock, together_s: float) -> None:
        """The end of training is held back by up to `together_s`, so that more of it can share a batch."""
        self._trainer, self._blobs, self._clock, self._together_s = Trainer(bench, blobs), blobs, clock, together_s
        self._waiting: list[tuple[tuple[Train, Shard | None, Stop | None], Deliver]] = []

    def do(self, shard: Shard | None, job: Record, share: float, deliver: Deliver) -> None:
        """Do `share` of a node's job or, with no shard, of the coordinator's."""
        stop = None if share >= 1 else lambda done: done >= share
        if isinstance(job, Train):
            if not self._waiting:
                self._clock.at(self._clock.now_s + self._together_s, self._train)
            self._waiting.append(((job, shard, stop), deliver))
            return
        result = run_job(self._blobs, partial(attempt, lambda job: self._trainer.run(job, shard, stop)), job)
        if isinstance(result, Failed):  # in the field the node would carry on, but a result without it would mislead
            raise InputError(result.reason) if result.cause == "input" else RuntimeError(result.reason)
        deliver(result)

    def _train(self) -> None:
        waiting, self._waiting = self._waiting, []
        for (_, deliver), result in zip(waiting, self._trainer.train([order for order, _ in waiting]), strict=True):
            deliver(result)
