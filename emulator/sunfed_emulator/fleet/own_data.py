"""Emulated nodes that each have a data folder of their own, as in the field."""

from collections.abc import Sequence

from sunfed.errors import InputError
from sunfed.learning.jobs.context import JobContext
from sunfed.learning.jobs.runner import JobRunner


def node_runners(context: JobContext, folders: Sequence[str]) -> list[JobRunner]:
    """`context` is the coordinator's. Each folder is listed now, so that a fault in it is named before any work."""
    runners = []
    for index, data in enumerate(folders):
        (folder := context.folder / f"node-{index}").mkdir(parents=True, exist_ok=True)
        worker_config = context.worker_config.changed(
            task=context.worker_config.task.changed(data=data), folder=str(folder)
        )
        runners.append(JobRunner(worker_config, context.blobs, context))
        try:
            runners[-1].context.dataset("train")
        except InputError as error:
            raise InputError(f"fleet.data lists {data}, which cannot be a node's task.data: {error}") from error
    return runners
