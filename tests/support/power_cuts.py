"""Each function runs inside a service, and makes its power fail once. The file `mark` says that it has."""

import dataclasses
import os
import signal
import sys
from pathlib import Path

from sunfed.ipc import worker
from sunfed.protocol.messages import COORDINATOR, Chunk
from sunfed.service.host import Host
from sunfed.storage.partial_blobs import DiskInbox
from sunfed.storage.store import Store

PART_BYTES = 8192  # of a blob that have arrived, or left, by then


def prelude(function, mark):
    """Return the code that calls one of these functions in another process."""
    path = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})"
    return f"{path}\nimport {__name__}; {__name__}.{function.__name__}({str(mark)!r})"


def cut_if(due, mark):
    if due and not Path(mark).exists():
        Path(mark).touch()
        os.killpg(0, signal.SIGKILL)  # `Processes` gives each service a group of its own


def while_downloading(mark):
    def append(inbox, peer, digest, data, real=DiskInbox.append):
        cut_if(inbox.size_bytes(peer, digest) >= PART_BYTES, mark)
        real(inbox, peer, digest, data)

    DiskInbox.append = append


def while_training(mark):
    worker.COMMAND = (sys.executable, "-c", prelude(run_worker, mark))


def run_worker(mark):
    from sunfed.entrypoints.worker import main
    from sunfed.learning.jobs.runner import JobRunner

    def run(runner, job, shard, stop, real=JobRunner.run):
        return real(runner, job, shard, lambda share: cut_if(share > 0.3, mark) or stop(share))

    JobRunner.run = run
    main()


def while_uploading(mark):
    def init(host, name, machine, ports, real=Host.__init__):
        def send(peer, message, payload):
            cut_if(isinstance(message, Chunk) and message.offset >= PART_BYTES, mark)
            ports.send(peer, message, payload)

        real(host, name, machine, dataclasses.replace(ports, send=send))

    Host.__init__ = init


def while_gathering(mark):
    def commit(store, real=Store.commit):
        real(store)
        cut_if(len(store.load(COORDINATOR, "pending/")) >= 2, mark)

    Store.commit = commit
