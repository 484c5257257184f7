"""The base of everything that is sent, stored or handed to a worker: frozen, validated, packed as msgpack."""

import hashlib
from typing import Annotated, Any

import msgpack
from pydantic import BaseModel, ConfigDict, Field

MAX_BLOB_BYTES = 1 << 30
MAX_CLASSES = 10_000

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
# Names become MQTT topic levels and folder names, so they hold no separator or wildcard.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Text = Annotated[str, Field(max_length=1000)]
Classes = Annotated[tuple[Annotated[str, Field(min_length=1, max_length=255)], ...], Field(max_length=MAX_CLASSES)]
Count = Annotated[int, Field(ge=0, le=1 << 53)]
Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    # Schemas are built on first use, which keeps start-up short and the idle agent small.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def pack(self) -> bytes:
        return msgpack.packb(self.__pydantic_serializer__.to_python(self))

    def changed(self, **fields: Any) -> Any:
        """As `model_copy`, at a third of its cost: a state machine does this for every event."""
        copy, put = object.__new__(type(self)), object.__setattr__
        put(copy, "__dict__", self.__dict__ | fields)
        put(copy, "__pydantic_fields_set__", self.__pydantic_fields_set__.union(fields))
        put(copy, "__pydantic_extra__", None)
        put(copy, "__pydantic_private__", None)
        return copy


class Blob(Record):
    """Names a file by its SHA-256."""

    digest: Digest
    size_bytes: Annotated[int, Field(gt=0, le=MAX_BLOB_BYTES)]


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def seed_for(*parts: object) -> int:
    """Derive an independent seed, so that no result depends on the order in which nodes act."""
    return int(digest_of(repr(parts).encode())[:12], 16)
