"""The message codec, on the messages of a real course."""

import random

import msgpack
import pytest

from simulation.harness.world import World, miniature
from sunfed.errors import PeerError
from sunfed.protocol import messages
from sunfed.protocol.events import Received, Undecodable
from sunfed.protocol.messages import (
    COORDINATOR,
    MAX_MESSAGE_BYTES,
    VERSION,
    Decline,
    Hello,
    Offer,
    Pass,
    decode,
    encode,
)

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2**48,
    2**63,
    0.5,
    1e-320,
    1e308,
    float("nan"),
    "",
    "a" * 64,
    "x" * 2000,
    b"",
    [],
    {},
]


@pytest.fixture(scope="module")
def samples():
    """The longest of each kind, and of each kind of invitation."""
    with miniature():
        world = World("generations", nodes=2)
        world.until(lambda: world.resting)
    found = sorted([*world.messages(object), Hello(), Pass(turn=1, round=2), Decline(round=1, reason="é")], key=size)
    return list({(type(message), getattr(message, "work", None)): message for message in found}.values())


def size(message):
    return len(message.pack())


def mutated(body, rng):
    """The same tree with one value replaced or left out."""
    if not (isinstance(body, dict | list | tuple) and body) or rng.random() < 0.05:
        return rng.choice(ODD_VALUES)
    body = dict(body) if isinstance(body, dict) else list(body)
    key = rng.choice(list(body) if isinstance(body, dict) else range(len(body)))
    body[key] = mutated(body[key], rng)
    if rng.random() < 0.05:
        del body[key]
    return body


def test_every_kind_comes_back_equal(samples):
    assert len({type(message) for message in samples}) == 11
    for message in samples:
        assert decode(encode(message)) == message


def test_split_truncated_and_repeated_payloads_are_refused(samples):
    for payload in map(encode, samples):
        for at in range(0, len(payload), 7):
            for wrong in [payload[:at], payload + payload[: at + 1], bytes([VERSION]) + payload[at + 2 :] + payload]:
                with pytest.raises(PeerError):
                    decode(wrong)


def test_damaged_bytes_give_a_message_or_a_peer_error(samples):
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        payload = bytearray(encode(rng.choice(samples)))
        for _ in range(rng.randint(1, 3)):
            payload[rng.randrange(len(payload))] = rng.randrange(256)
        try:
            message = decode(bytes(payload))
        except PeerError as error:
            refused += 1
            assert len(str(error)) < 500
        else:
            assert decode(encode(message)) == message
    assert 1500 < refused < 3000


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        bytes([VERSION]) + bytes(MAX_MESSAGE_BYTES),
        bytes([VERSION]) + b"\x91" * 100_000,
        bytes([VERSION]) + b"\xdd\xff\xff\xff\xff",
        bytes([VERSION]) + msgpack.packb({"kind": "unheard of"}),
    ],
    ids=["empty", "too long", "deep", "a huge list", "unknown kind"],
)
def test_payloads_past_the_limits_are_refused(payload):
    with pytest.raises(PeerError):
        decode(payload)


@pytest.mark.parametrize("course", ["papers", "scratch", "generations"])
def test_neither_machine_raises_on_any_message_that_the_codec_lets_through(course):
    """Each trial is on a machine booted from the disk of the moment, so the fleet itself goes on unharmed."""
    world, rng, tried = World(course, nodes=2), random.Random(1), 0

    def also_mutants(sent):
        nonlocal tried
        station = world.hub if sent.receiver == COORDINATOR else world.nodes[sent.receiver]
        for _ in range(0 if isinstance(sent.message, messages.Want | messages.Chunk) else 30):
            try:
                message = decode(bytes([VERSION]) + msgpack.packb(mutated(sent.message.model_dump(), rng)))
            except PeerError:
                continue
            twin, tried = station.twin(), tried + 1
            others = [Received("n0", world.messages(Offer, "n0")[-1])] if isinstance(message, Offer) else []
            for event in [Received(sent.sender, message), *others, Undecodable(sent.sender, "x")]:
                actions = twin.handle(event, station.now_s + 100 * (not isinstance(event, Received)))
                for action in actions:
                    for record in (getattr(action, name, None) for name in ("message", "record")):
                        assert record is None or type(record).model_validate(msgpack.unpackb(record.pack())) == record
        return [0.05]

    world.run(5)
    world.delays = also_mutants
    world.close_rounds(4)
    assert tried > 100
