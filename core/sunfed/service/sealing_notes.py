"""What `status` says of sealing: whether it is on, and in whose names unsealed messages have come.

Anyone at the broker can send those, so the notes are bounded, lapse by themselves, and no decision rests on them.
"""

import logging

from sunfed.formatting import some
from sunfed.protocol.messages import COORDINATOR, VERSION
from sunfed.records import Record
from sunfed.storage.store import Store
from sunfed.units import DAY_S, HOUR_S

logger = logging.getLogger(__name__)

OWNER, KEY = "@link", "sealing"
MAX_SENDERS = 100
REFRESH_S, KEPT_S = HOUR_S, DAY_S
NO_KEYS = "Messages are unsealed, since there is no [broker.tls]. `sunfed init` makes a fleet with keys"


class UnsealedSender(Record):
    at_s: float
    is_newer: bool  # by its version, than this end


class Sealing(Record):
    is_on: bool = True
    senders: dict[str, UnsealedSender] = {}

    @classmethod
    def of(cls, store: Store) -> "Sealing":
        return cls.model_validate(store.load(OWNER).get(KEY, {}))

    def recent(self, now_s: float) -> dict[str, UnsealedSender]:
        return {name: sender for name, sender in self.senders.items() if now_s - sender.at_s < KEPT_S}

    def notes(self, now_s: float) -> list[str]:
        if not self.is_on:
            return [NO_KEYS]
        notes, senders = [], sorted(self.recent(now_s).items())
        for is_newer, what, where in (
            (False, "unsealed messages", "there"),
            (True, "messages of a later protocol", "here"),
        ):
            if names := [
                "the coordinator" if name == COORDINATOR else name for name, it in senders if it.is_newer == is_newer
            ]:
                notes.append(f"Unverified: {what} came in the name of {some(names)}. Upgrade sunfed {where}")
        return notes


class SealingNotes:
    def __init__(self, store: Store, is_on: bool) -> None:
        self._store, self._sealing = store, Sealing.of(store)
        if is_on != self._sealing.is_on:
            self._keep(Sealing(is_on=is_on))
        if not is_on:
            logger.warning(NO_KEYS)

    def note_unsealed(self, peer: str, data: bytes, now_s: float) -> None:
        senders = self._sealing.recent(now_s)
        if now_s - senders[peer].at_s >= REFRESH_S if peer in senders else len(senders) < MAX_SENDERS:
            sender = UnsealedSender(at_s=now_s, is_newer=data[:1] > bytes([VERSION]))
            logger.warning("%s", *Sealing(senders={peer: sender}).notes(now_s))
            self._keep(Sealing(senders=senders | {peer: sender}))

    def note_sealed(self, peer: str) -> None:
        if peer in self._sealing.senders:
            self._keep(Sealing(senders={name: it for name, it in self._sealing.senders.items() if name != peer}))

    def _keep(self, sealing: Sealing) -> None:
        self._sealing = sealing
        self._store.save(OWNER, KEY, sealing)
