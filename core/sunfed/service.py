"""The loop of both long-running services: real time, a real broker, and jobs on a thread."""

import logging
import math
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sunfed import messages
from sunfed.blobs import Blobs
from sunfed.clock import Clock, Mark
from sunfed.errors import InputError
from sunfed.host import Host, Ports
from sunfed.inbox import DiskInbox
from sunfed.jobs import Failed
from sunfed.link import BrokerSettings, Link
from sunfed.machine import Connected, Done, Event, Machine, Run
from sunfed.notify import Notifier
from sunfed.records import Record
from sunfed.store import Store
from sunfed.task import Shard, Workbench
from sunfed.worker import Worker

logger = logging.getLogger(__name__)

CLOCK = "@clock"
# The queue's timer stands still during suspend, so the real clock is read at least this often.
LONGEST_WAIT_S = 30.0
MAX_QUEUED_MESSAGES = 4096
FAREWELL_S = 3.0  # for the last messages to leave before a suspend


class Service:
    """Owns one state folder. `run_job` may be replaced, to run some jobs without the worker."""

    def __init__(self, name: str, folder: Path, broker: BrokerSettings, bench: Workbench, shard: Shard | None) -> None:
        self._name = name
        self._resources = ExitStack()
        self.store = Store(folder)
        self._resources.callback(self.store.close)
        try:
            self._resources.enter_context(FileLock(folder / "lock", timeout=0))
        except Timeout as error:
            raise InputError(f"{folder} is in use by another service. Stop it, or set another state_dir.") from error
        last = self.store.load(CLOCK).get("mark")
        self.clock = Clock(last and Mark.model_validate(last))
        self.blobs = Blobs(folder / "blobs")
        self.worker = Worker(bench, shard, self.blobs.folder)
        self.run_job: Callable[[Record], Record] = self.worker.run
        self._inbox = DiskInbox(folder / "inbox", self.blobs)
        self._queue: queue.SimpleQueue[Callable[[Host, float], None] | None] = queue.SimpleQueue()
        self._link = Link(broker, name, self._on_message, partial(self._post, Connected()))
        self.sleep: Callable[[float], object] = lambda _duration_s: None
        self._notifier = Notifier()
        self._busy = self._unswept = False
        self._poll: Callable[[], Iterable[Event]] = tuple
        self._poll_s = self._poll_at_s = math.inf

    def saved(self) -> dict[str, Any]:
        return self.store.load(self._name)

    def poll(self, events: Callable[[], Iterable[Event]], every_s: float) -> None:
        self._poll, self._poll_s, self._poll_at_s = events, every_s, -math.inf

    def log(self, row: Record) -> None:
        """Add to the history from any thread. The row is written with the next commit."""
        self._queue.put(lambda _host, now_s: self.store.log(self._name, now_s, row))

    def run(
        self,
        machine: Machine,
        observe: Callable[[Record], None],
        running: Callable[[], bool],
        first: Event | None = None,
    ) -> None:
        """Serve until SIGINT or SIGTERM, or until `running` says no."""
        ports = Ports(self.store, self.blobs, self._inbox, self, self._send, self._suspend, self._commit, observe)
        host = Host(self._name, machine, ports)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._queue.put(None))
        with self._resources as resources:
            resources.callback(self.worker.close)
            resources.callback(self._link.close)
            resources.callback(self._commit)
            resources.callback(self._notifier.stopping)
            self._link.start()
            if first:
                host.handle(first, self.clock.now_s())
            host.tick(self.clock.now_s())
            self._notifier.ready()
            while running() and self._step(host):
                if self._unswept and not self._busy:
                    self.blobs.sweep(machine.blobs_in_use())
                    self._unswept = False

    def start(self, run: Run) -> None:
        self._busy = True
        self.worker.expect(run.cost)
        threading.Thread(target=self._work, args=(run.job,), daemon=True).start()

    def stop(self) -> None:
        self.worker.stop()

    def _step(self, host: Host) -> bool:
        self._notifier.alive()
        if (now_s := self.clock.now_s()) >= self._poll_at_s:
            self._poll_at_s = now_s + self._poll_s
            for event in self._poll():
                host.handle(event, now_s)
        if host.wake_at_s() <= now_s:
            host.tick(now_s)
        wait_s = min(host.wake_at_s(), self._poll_at_s) - self.clock.now_s()
        try:
            step = self._queue.get(timeout=min(max(wait_s, 0), LONGEST_WAIT_S, self._notifier.interval_s))
        except queue.Empty:
            return True
        if step:
            step(host, self.clock.now_s())
        return step is not None

    def _work(self, job: Record) -> None:
        try:
            result = self.run_job(job)
        except Exception as error:  # the machine must hear of every job's end, or it would wait for ever
            logger.exception("A job crashed")
            result = Failed(reason=repr(error)[:1000])
        if isinstance(result, Failed):
            logger.error("%s failed: %s", type(job).__name__, result.reason)
        self._queue.put(partial(self._finish, result))

    def _finish(self, result: Record, host: Host, now_s: float) -> None:
        self._busy, self._unswept = False, True
        host.handle(Done(result), now_s)

    def _post(self, event: Connected) -> None:
        self._queue.put(lambda host, now_s: host.handle(event, now_s))

    def _on_message(self, peer: str, payload: bytes) -> None:
        if len(payload) > messages.MAX_MESSAGE_BYTES:
            logger.warning("Refused %d bytes from %s: the limit is %d", len(payload), peer, messages.MAX_MESSAGE_BYTES)
        elif self._queue.qsize() < MAX_QUEUED_MESSAGES:  # what is dropped is sent again
            self._queue.put(lambda host, now_s: host.receive(peer, payload, now_s))

    def _send(self, peer: str, _message: messages.Message, payload: bytes) -> None:
        self._link.send(peer, payload)

    def _suspend(self, duration_s: float) -> None:
        threading.Thread(target=self._doze, args=(duration_s,), daemon=True).start()

    def _doze(self, duration_s: float) -> None:
        time.sleep(FAREWELL_S)
        self.sleep(duration_s - FAREWELL_S)
        self._post(Connected())

    def _commit(self) -> bool:
        if self.store.dirty:
            self.store.save(CLOCK, "mark", self.clock.mark())
            self.store.commit()
        return True
