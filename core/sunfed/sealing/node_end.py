"""A node's end. It has no timer: each message that the node repeats also repeats its request for a session."""

import logging
import secrets
from collections import deque
from collections.abc import Sequence

from sunfed.errors import PeerError
from sunfed.protocol import frames
from sunfed.protocol.frames import HEADER_BYTES, ID_BYTES, TAG_BYTES, Frame
from sunfed.protocol.messages import COORDINATOR
from sunfed.sealing.channel import Mail, Opened
from sunfed.sealing.handshake import Identity, NodeHandshake
from sunfed.sealing.session import Session

logger = logging.getLogger(__name__)

RECENT_TAGS = 16


class NodeEnd:
    """A session serves until the next is proved, so a forged reset or handshake takes nothing away."""

    def __init__(self, name: str, identity: Identity) -> None:
        self._name, self._fleet, self._context = name, identity.fleet, identity.context(is_node=True)
        self._session: Session | None = None
        self._tags: deque[bytes] = deque(maxlen=RECENT_TAGS)  # of its latest frames
        self._id = b""  # of the handshake that is wanted, if one is
        self._handshake: NodeHandshake | None = None

    def seal(self, outbox: Sequence[Mail], now_s: float) -> list[Mail]:
        """With no session they are dropped, and the hello that opens one has them repeated."""
        sealed = []
        for _, payload in outbox:
            if self._session and not self._session.is_spent:
                sealed.append(self._session.seal(payload))
                self._tags.append(sealed[-1][-TAG_BYTES:])
        if outbox and (self._id or len(sealed) < len(outbox)):
            sealed.append(self._request())
        return [(COORDINATOR, frame) for frame in sealed]

    def open(self, peer: str, frame: bytes, now_s: float) -> Opened:
        kind, (handshake_id, records) = frames.type_of(frame), frames.split_handshake(frame)
        is_awaited = bool(self._id) and handshake_id == self._id
        try:
            match kind:
                case Frame.DATA if self._session:
                    return Opened(self._session.open(frame))
                case Frame.RESET if self._is_news(frame[HEADER_BYTES:]):
                    return Opened(replies=[self._request()])
                case Frame.CLIENT_HELLO if is_awaited:
                    if not (self._handshake and self._handshake.client_hello == records):
                        self._handshake = NodeHandshake(self._context, self._fleet, self._name, records)
                    return Opened(replies=[Frame.SERVER_FLIGHT.pack(self._id + self._handshake.server_flight)])
                case Frame.CLIENT_FLIGHT if is_awaited and (handshake := self._handshake):
                    # If it fails, the same id would only bring the same flight again.
                    self._id, self._handshake = secrets.token_bytes(ID_BYTES), None
                    earlier, self._session, self._id = self._session, handshake.finish(records), b""
                    self._tags.clear()
                    if not earlier:  # the broker can bring about later ones at will
                        logger.info("The coordinator has proved who it is, and messages are sealed")
        except PeerError as error:
            logger.warning("Ignored a frame in the name of %s: %s", peer, error)
        return Opened(unsealed=kind is None)

    def _is_news(self, tag: bytes) -> bool:
        """Whether a reset is about the present session, and not yet acted on."""
        return not tag or (tag in self._tags and not self._id)

    def _request(self) -> bytes:
        self._id = self._id or secrets.token_bytes(ID_BYTES)
        return Frame.REQUEST.pack(self._id)
