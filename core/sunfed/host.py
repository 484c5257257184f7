"""Carries out a state machine's actions through ports. The services and the emulator differ only in those ports."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from sunfed import messages
from sunfed.blobs import Blobs
from sunfed.errors import PeerError
from sunfed.machine import Action, Event, Fetch, Fetched, Log, Machine, Received, Run, Save, Send, Stop, Tick
from sunfed.messages import CHUNK_BYTES, Chunk, Message, Want
from sunfed.records import Record
from sunfed.store import Store
from sunfed.transfer import Inbox, Transfers

logger = logging.getLogger(__name__)


class Jobs(Protocol):
    """Runs one job at a time, and later hands its result to the host as `Done`."""

    def start(self, run: Run) -> None: ...

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Ports:
    store: Store
    blobs: Blobs
    inbox: Inbox
    jobs: Jobs
    send: Callable[[str, Message], None]
    commit: Callable[[], None]  # called before anything leaves
    observe: Callable[[Record], None]  # sees each row of history


class Host:
    def __init__(self, name: str, machine: Machine, ports: Ports) -> None:
        self.name = name
        self.machine = machine
        self._ports = ports
        self._transfers = Transfers(ports.inbox)

    def wake_at_s(self) -> float:
        return min(self.machine.wake_at_s(), self._transfers.wake_at_s())

    def tick(self, now_s: float) -> None:
        self._perform([*self._transfers.tick(now_s), *self.machine.handle(Tick(), now_s)], now_s)

    def handle(self, event: Event, now_s: float) -> None:
        self._perform(self.machine.handle(event, now_s), now_s)

    def receive(self, peer: str, payload: bytes, now_s: float) -> None:
        try:
            message = messages.decode(payload)
        except PeerError as error:
            logger.warning("Refused a message from %s: %s", peer, error)
            return
        if isinstance(message, Want):
            self._serve(peer, message)
        elif isinstance(message, Chunk):
            self._perform(self._transfers.receive(peer, message, now_s), now_s)
        else:
            self.handle(Received(peer, message), now_s)

    def _serve(self, peer: str, want: Want) -> None:
        # Blobs hold models and updates, never samples, and only a peer that was told a digest can ask for it.
        try:
            data = self._ports.blobs.read(want.digest, want.offset, CHUNK_BYTES)
        except FileNotFoundError:
            return  # a late request, for a round that has closed
        if data:
            self._ports.send(peer, Chunk(digest=want.digest, offset=want.offset, data=data))

    def _perform(self, actions: Iterable[Action | Fetched], now_s: float) -> None:
        ports, queue = self._ports, deque(actions)
        outward: list[Send | Run | Stop] = []
        while queue:
            match action := queue.popleft():
                case Save(key, record):
                    ports.store.save(self.name, key, record)
                case Log(record):
                    ports.store.log(self.name, now_s, record)
                    ports.observe(record)
                case Fetch(peer, blobs):
                    queue += self._transfers.fetch(peer, blobs, now_s)
                case Fetched():
                    queue += self.machine.handle(action, now_s)
                case _:
                    outward.append(action)
        ports.commit()
        for action in outward:
            match action:
                case Send(peer, message):
                    ports.send(peer, message)
                case Run():
                    ports.jobs.start(action)
                case Stop():
                    ports.jobs.stop()
