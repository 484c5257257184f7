"""The coordinator's end. It only answers, and has at most one handshake with each node."""

import logging
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sunfed import keys
from sunfed.errors import InputError, PeerError
from sunfed.protocol import frames, messages
from sunfed.protocol.frames import ID_BYTES, TAG_BYTES, Frame
from sunfed.protocol.messages import COORDINATOR, Hello
from sunfed.sealing.channel import Mail, Opened
from sunfed.sealing.handshake import CoordinatorHandshake, Identity
from sunfed.sealing.session import Session

logger = logging.getLogger(__name__)

MAX_HANDSHAKES = 1024  # anyone can begin one, under any name
HELD_MESSAGES, HELD_S = 8, 60.0  # for a node that has no session; older ones would carry stale deadlines

_HELLO = messages.encode(Hello())


class _Answer(NamedTuple):
    """To a node's request. It is kept, to be repeated, until the node's first message shows that it has the keys."""

    handshake_id: bytes
    frames: Sequence[bytes]
    handshake: CoordinatorHandshake | None = None  # while it waits for the node's flight


class CoordinatorEnd:
    def __init__(self, identity: Identity) -> None:
        self._fleet, self._context = identity.fleet, identity.context(is_node=False)
        self._authority = keys.read_certificate(Path(identity.ca_file))
        if (names := keys.names_in(keys.read_certificate(Path(identity.cert_file)))) != [COORDINATOR]:
            raise InputError(
                f"broker.tls.cert_file = {identity.cert_file!r} is for {names!r}, and nodes trust only "
                f"{COORDINATOR!r}. Use the coordinator.crt that `sunfed init` made."
            )
        self._sessions: dict[str, Session] = {}  # the newest
        self._in_use: dict[str, Session] = {}  # the newest that the node has sent under
        self._answers: OrderedDict[str, _Answer] = OrderedDict()  # the oldest first
        self._held: dict[str, deque[tuple[float, bytes]]] = defaultdict(lambda: deque(maxlen=HELD_MESSAGES))

    def seal(self, outbox: Sequence[Mail], now_s: float) -> list[Mail]:
        sealed, lacking = [], dict[str, bytes]()
        for node, payload in outbox:
            if (session := self._sessions.get(node)) and not session.is_spent:
                sealed.append((node, session.seal(payload)))
                continue
            lacking[node] = Frame.RESET.pack()
            if payload != _HELLO:  # every session opens with one
                self._held[node].append((now_s, payload))
        return sealed + list(lacking.items())

    def open(self, peer: str, frame: bytes, now_s: float) -> Opened:
        handshake_id, records = frames.split_handshake(frame)
        match frames.type_of(frame):
            case Frame.DATA:
                return self._open_data(peer, frame)
            case Frame.REQUEST if len(handshake_id) == ID_BYTES:
                return Opened(replies=self._answer(peer, handshake_id))
            case Frame.SERVER_FLIGHT:
                return Opened(replies=self._finish(peer, handshake_id, records, now_s))
            case None:  # any answer makes an older node log that the versions differ
                return Opened(replies=[Frame.RESET.pack(bytes(TAG_BYTES))], unsealed=True)
        return Opened()

    def _open_data(self, node: str, frame: bytes) -> Opened:
        reset = [Frame.RESET.pack(frame[-TAG_BYTES:])]
        if not (session := self._sessions.get(node)):
            return Opened(replies=reset)
        try:
            payload = session.open(frame)
        except PeerError as error:
            with suppress(PeerError):  # so that a new handshake loses nothing that was under way
                if earlier := self._in_use.get(node):
                    return Opened(earlier.open(frame), reset)
            logger.warning("Ignored a frame in the name of %s: %s", node, error)
            return Opened(replies=reset)
        self._in_use[node] = session
        if (answer := self._answers.get(node)) and not answer.handshake:
            del self._answers[node]
        return Opened(payload)

    def _answer(self, node: str, handshake_id: bytes) -> Sequence[bytes]:
        answer = self._answers.pop(node, None)
        if not answer or answer.handshake_id != handshake_id:
            handshake = CoordinatorHandshake(self._context, self._fleet, node)
            answer = _Answer(handshake_id, [Frame.CLIENT_HELLO.pack(handshake_id + handshake.client_hello)], handshake)
        self._answers[node] = answer
        if len(self._answers) > MAX_HANDSHAKES:
            self._answers.popitem(last=False)
        return answer.frames

    def _finish(self, node: str, handshake_id: bytes, server_flight: bytes, now_s: float) -> list[bytes]:
        answer = self._answers.get(node)
        if not (answer and answer.handshake and answer.handshake_id == handshake_id):
            return []
        del self._answers[node]
        try:
            keys.check_node(answer.handshake.read_certificate(server_flight), self._authority, node)
        except PeerError as error:
            logger.warning("Refused a handshake in the name of %s: %s", node, error)
            return []
        session, flight = answer.handshake.grant()
        self._sessions[node] = session
        opening = [Frame.CLIENT_FLIGHT.pack(handshake_id + flight), session.seal(_HELLO)]
        self._answers[node] = _Answer(handshake_id, opening)
        return opening + [session.seal(payload) for at_s, payload in self._held.pop(node, ()) if now_s - at_s <= HELD_S]
