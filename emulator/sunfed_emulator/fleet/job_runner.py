"""Does the emulated machines' jobs for real. Training jobs that end together are done as one batch."""

from collections.abc import Callable, Sequence
from functools import partial

from sunfed.config.task import Shard
from sunfed.errors import InputError
from sunfed.learning.jobs.runner import JobRunner
from sunfed.learning.schedule import Stop
from sunfed.protocol.jobs import Failed, WorkJob, attempt
from sunfed.records import Record
from sunfed_coordinator.wiring import run_job
from sunfed_emulator.fleet.clock import VirtualClock
from sunfed_emulator.fleet.hosts import JobFunction
from sunfed_emulator.fleet.own_data import node_runners

Deliver = Callable[[Record], None]


class EmulatedWorker:
    def __init__(self, runner: JobRunner, clock: VirtualClock, together_s: float) -> None:
        """The end of training is held back by up to `together_s`, so that more of it can share a batch."""
        self._runner, self._blobs, self._clock, self._together_s = runner, runner.context.blobs, clock, together_s
        self._waiting: list[tuple[tuple[WorkJob, Shard | None, Stop | None], Deliver]] = []

    def for_nodes(self, nodes: int, folders: Sequence[str] | None) -> list[JobFunction]:
        """Each node has a shard of the task's data, or a folder of its own."""
        if folders is None:
            return [partial(self.do, Shard(index=index, of=nodes)) for index in range(nodes)]
        runners = node_runners(self._runner.context, folders)
        return [partial(EmulatedWorker(runner, self._clock, self._together_s).do, None) for runner in runners]

    def do(self, shard: Shard | None, job: Record, share: float, deliver: Deliver) -> None:
        """Do `share` of a job on a shard, or on all the runner's data."""
        stop = None if share >= 1 else lambda done: done >= share
        if isinstance(job, WorkJob) and job.work == "train":
            if not self._waiting:
                self._clock.at(self._clock.now_s + self._together_s, self._train)
            self._waiting.append(((job, shard, stop), deliver))
            return
        result = run_job(self._blobs, partial(attempt, lambda job: self._runner.run(job, shard, stop)), job)
        if isinstance(result, Failed):  # in the field the node would carry on, but a result without it would mislead
            raise InputError(result.reason) if result.cause == "input" else RuntimeError(result.reason)
        deliver(result)

    def _train(self) -> None:
        waiting, self._waiting = self._waiting, []
        for (_, deliver), result in zip(waiting, self._runner.train([task for task, _ in waiting]), strict=True):
            deliver(result)
