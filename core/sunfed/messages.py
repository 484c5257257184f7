"""Everything that crosses the network. A node starts every exchange, and any message may be lost, repeated or late."""

from functools import cache
from typing import Annotated, Literal

import msgpack
from pydantic import Field, TypeAdapter, ValidationError

from sunfed.errors import PeerError
from sunfed.jobs import Card, Config, Route
from sunfed.methods import Epochs, Recipe
from sunfed.records import MAX_CLASSES, Amount, Blob, Classes, Count, Digest, Record, Text, digest_of

VERSION = 1
CHUNK_BYTES = 64 * 1024
MAX_MESSAGE_BYTES = 256 * 1024
COORDINATOR = "@coordinator"  # no node can have this name

Seconds = Annotated[float, Field(ge=0, le=400 * 86400)]


class Terms(Record):
    """What the fleet learns and how. Sent to a node whose offer names other terms."""

    kind: Literal["terms"] = "terms"
    card: Card
    recipe: Recipe
    seed: int

    def digest(self) -> str:
        return digest_of(self.pack())


class Offer(Record):
    """A node's state, and what taking part would cost it. It is repeated, under one `turn`, until answered."""

    kind: Literal["offer"] = "offer"
    turn: Count
    terms: Digest | None
    stored_j: Amount | None
    margin_j: float
    link_bps: Amount
    samples: Count
    latency_s: Amount
    cost_j: Amount | None  # of the best plan within the margin
    reason: Text = ""  # why there is none
    held: Annotated[tuple[Digest, ...], Field(max_length=8)] = ()
    classes: Classes | None = None  # sent until the coordinator has heard them
    expires_in_s: Seconds
    next_in_s: Seconds  # until the offer after this one


class Standby(Record):
    """The offer is held for the next selection."""

    kind: Literal["standby"] = "standby"
    turn: Count


class Pass(Record):
    """The offer was not taken up."""

    kind: Literal["pass"] = "pass"
    turn: Count
    round: Count


class Invitation(Record):
    kind: Literal["invitation"] = "invitation"
    turn: Count
    round: Count
    remaining_s: Seconds
    route: Route
    max_epochs: Epochs | None


class Decline(Record):
    kind: Literal["decline"] = "decline"
    round: Count
    reason: Text


class Update(Record):
    """Names a finished update, which the coordinator then pulls. It is repeated until its receipt comes."""

    kind: Literal["update"] = "update"
    round: Count
    blob: Blob
    samples: Annotated[int, Field(ge=1, le=1 << 32)]
    config: Config
    energy_j: Amount


class Receipt(Record):
    kind: Literal["receipt"] = "receipt"
    round: Count
    refusal: Text = ""


class Want(Record):
    kind: Literal["want"] = "want"
    digest: Digest
    offset: Count


class Chunk(Record):
    kind: Literal["chunk"] = "chunk"
    digest: Digest
    offset: Count
    data: Annotated[bytes, Field(strict=True, min_length=1, max_length=CHUNK_BYTES)]


Message = Terms | Offer | Standby | Pass | Invitation | Decline | Update | Receipt | Want | Chunk


@cache
def _adapter() -> TypeAdapter[Message]:
    return TypeAdapter(Annotated[Message, Field(discriminator="kind")])


def encode(message: Message) -> bytes:
    """One byte of version, then msgpack."""
    return bytes([VERSION]) + message.pack()


def decode(payload: bytes) -> Message:
    if not 1 < len(payload) <= MAX_MESSAGE_BYTES:
        raise PeerError(f"a message of {len(payload)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    if payload[0] != VERSION:
        raise PeerError(f"protocol version {payload[0]}, and this end speaks {VERSION}: install one release on both")
    try:
        body = msgpack.unpackb(memoryview(payload)[1:], max_array_len=MAX_CLASSES, max_map_len=MAX_CLASSES)
        return _adapter().validate_python(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise PeerError(f"{'.'.join(map(str, first['loc']))!r:.200}: {first['msg']!r:.200}") from error
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise PeerError(f"not msgpack: {error!r:.200}") from error
