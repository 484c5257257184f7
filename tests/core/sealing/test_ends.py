"""Both ends of the sealing, wired in memory with the keys that `sunfed init` and `sunfed enroll` make."""

import random
import shutil
import subprocess
import sys
from collections import defaultdict
from itertools import count
from pathlib import Path

import pytest

from sunfed import keys
from sunfed.errors import InputError
from sunfed.protocol import messages
from sunfed.protocol.frames import ENVELOPE_BYTES, Frame, type_of
from sunfed.protocol.messages import COORDINATOR, Hello
from sunfed.sealing import coordinator_end, session
from sunfed.sealing.coordinator_end import CoordinatorEnd
from sunfed.sealing.handshake import Identity
from sunfed.sealing.node_end import NodeEnd
from sunfed_coordinator.enrolment.authority import Authority
from sunfed_coordinator.enrolment.fleet_folder import Fleet

NODES = ("north", "south")
HELLO = messages.encode(Hello())


def make_identities(folder):
    fleet = Fleet(folder)
    fleet.create("127.0.0.1", 1, {})
    stems = {COORDINATOR: folder / "coordinator", "@broker": folder / "broker/broker"}
    stems |= {node: fleet.enroll(node, {}, lambda _table: None) / "node" for node in NODES}
    return {name: Identity("fleet", str(folder / "ca.crt"), f"{it}.crt", f"{it}.key") for name, it in stems.items()}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return make_identities(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def impostors(ours, tmp_path_factory):
    """Identities that claim a name: from another fleet, and issued with the broker's key."""
    folder, broker = tmp_path_factory.mktemp("theirs"), ours["@broker"]
    foreign = {name: it._replace(ca_file=broker.ca_file) for name, it in make_identities(folder).items()}
    key = keys.read_key(Path(broker.key_file))
    minted = {}
    for name in (COORDINATOR, "north"):
        path = folder / f"{name}.crt"
        Authority(key, keys.read_certificate(Path(broker.cert_file))).issue(path, name, key.public_key())
        path.write_bytes(path.read_bytes() + Path(broker.cert_file).read_bytes())
        minted[name] = broker._replace(cert_file=str(path))
    return {"foreign": foreign, "minted": minted}


class Net:
    """Frames wait in `flying` as (sender, receiver, frame). Messages are numbered, so that their order shows."""

    def __init__(self, identities):
        self.identities, self.ends, self.now_s = dict(identities), {}, 0.0
        self.flying, self.carried, self._numbers = [], [], count()
        self.sent, self.heard = defaultdict(list), defaultdict(list)
        for name in (COORDINATOR, *NODES):
            self.restart(name)

    def restart(self, name):
        """An end stores nothing, so this is also a lost state and a restored backup."""
        identity = self.identities[name]
        self.ends[name] = CoordinatorEnd(identity) if name == COORDINATOR else NodeEnd(name, identity)

    def send(self, sender, receiver):
        payload = b"message %08d" % next(self._numbers)
        self.sent[sender, receiver].append(payload)
        for peer, frame in self.ends[sender].seal([(receiver, payload)], self.now_s):
            self._post(sender, peer, frame)
        return payload

    def deliver(self, sender, receiver, frame):
        opened = self.ends[receiver].open(sender, frame, self.now_s)
        if opened.payload is not None:
            self.heard[sender, receiver].append(opened.payload)
        for reply in opened.replies:
            self._post(receiver, sender, reply)
        return opened

    def settle(self, loses=lambda _frame: False):
        for _ in range(1000):
            if not self.flying:
                return self
            if not loses((mail := self.flying.pop(0))[2]):
                self.deliver(*mail)
        pytest.fail("the ends answer each other for ever")

    def meet(self, node="north"):
        self.send(node, COORDINATOR)
        return self.settle()

    def passes(self, sender, receiver):
        payload = self.send(sender, receiver)
        return payload in self.settle().heard[sender, receiver]

    def _post(self, *mail):
        self.flying.append(mail)
        self.carried.append(mail)


@pytest.fixture
def net(ours):
    return Net(ours)


def altered(frame, rng):
    at = rng.randrange(len(frame))
    flipped = frame[:at] + bytes([frame[at] ^ 1 << rng.randrange(8)]) + frame[at + 1 :]
    return rng.choice([flipped, flipped, frame[:at], frame[:at] + rng.randbytes(rng.randrange(40))])


def either_way(rng):
    return tuple(rng.sample([rng.choice(NODES), COORDINATOR], 2))


@pytest.mark.parametrize("seed", range(30))
def test_whatever_the_link_does_only_sent_messages_arrive_once_and_in_order(net, seed, monkeypatch):
    rng, nonces, encrypt = random.Random(seed), [], session.bindings.crypto_aead_chacha20poly1305_ietf_encrypt

    def noting(payload, clear, nonce, key):
        nonces.append((key, nonce))
        return encrypt(payload, clear, nonce, key)

    monkeypatch.setattr(session.bindings, encrypt.__name__, noting)
    faults = ["lose", "reorder", "replay", "alter", "redirect", "reset", "restart"]
    weights = [15, 60, *(rng.choice([0, 1, 6]) for _ in faults[:-1]), 1]
    for step in rng.choices(["send", "pass", *faults], weights, k=500):
        net.now_s += rng.random()
        if step == "send" or not net.carried:
            net.send(*either_way(rng))
        elif step == "restart":
            net.restart(rng.choice(list(net.ends)))
        elif step == "reset":
            net.deliver(COORDINATOR, rng.choice(NODES), Frame.RESET.pack())
        elif step == "replay":
            net.deliver(*rng.choice(net.carried))
        elif step == "redirect":  # to another node, in another's name, or back to its sender
            net.deliver(*either_way(rng), rng.choice(net.flying or net.carried)[2])
        elif net.flying:
            sender, receiver, frame = net.flying.pop(rng.randrange(len(net.flying)) if step == "reorder" else 0)
            if step != "lose":
                net.deliver(sender, receiver, altered(frame, rng) if step == "alter" else frame)

    net.settle()
    for node in NODES:  # two repeats mend any state
        assert net.meet(node).meet(node).passes(node, COORDINATOR) and net.passes(COORDINATOR, node)
    for way, heard in net.heard.items():
        numbered = [payload for payload in heard if payload != HELLO or way[0] != COORDINATOR]
        assert numbered == sorted(set(numbered) & set(net.sent[way]))
    assert len(nonces) == len(set(nonces))
    assert not any(b"message" in frame for *_, frame in net.carried)


def test_a_session_outlives_heavy_loss_at_the_cost_of_the_envelope_alone(net):
    rng, before = random.Random(0), len(net.meet().carried)
    payloads = [net.send("north", COORDINATOR) for _ in range(200)]
    lost = {frame for *_, frame in net.flying if rng.random() < 0.5}
    net.settle(lost.__contains__)
    assert len(net.heard["north", COORDINATOR]) == 200 - len(lost)
    assert [len(frame) for *_, frame in net.carried[before:]] == [len(it) + ENVELOPE_BYTES for it in payloads]


@pytest.mark.parametrize("lost", [Frame.REQUEST, Frame.CLIENT_HELLO, Frame.SERVER_FLIGHT, Frame.CLIENT_FLIGHT])
def test_one_repeat_makes_up_for_any_lost_frame_of_a_handshake(net, lost):
    net.send("north", COORDINATOR)
    net.settle(lambda frame: type_of(frame) is lost)
    assert net.meet().heard[COORDINATOR, "north"] == [HELLO]


@pytest.mark.parametrize("restarted", [None, "north", COORDINATOR])
def test_a_whole_conversation_played_again_delivers_nothing(net, restarted):
    assert net.meet().passes("north", COORDINATOR) and net.passes(COORDINATOR, "north")
    recording = list(net.carried)
    if restarted:
        net.restart(restarted)
        net.send("north", COORDINATOR)
    assert [net.deliver(*mail).payload for mail in recording] == [None] * len(recording)


@pytest.mark.parametrize("way", [("north", COORDINATOR), (COORDINATOR, "north")])
def test_a_message_held_back_from_an_earlier_session_cannot_follow_a_newer_one(net, way):
    assert net.meet().passes(*way)
    net.send(*way)
    held_back = net.flying.pop()
    net.deliver(COORDINATOR, "north", Frame.RESET.pack())
    assert net.settle().passes(*way)
    assert net.deliver(*held_back).payload is None


def test_a_forged_reset_loses_no_message(net):
    net.meet().passes("north", COORDINATOR)
    net.deliver(COORDINATOR, "north", Frame.RESET.pack())
    for _ in range(8):
        net.send("north", COORDINATOR)
        net.send(COORDINATOR, "north")
        net.deliver(*net.flying.pop(0))
    net.settle()
    assert net.heard["north", COORDINATOR] == net.sent["north", COORDINATOR][1:]
    assert [it for it in net.heard[COORDINATOR, "north"] if it != HELLO] == net.sent[COORDINATOR, "north"]
    assert net.heard[COORDINATOR, "north"].count(HELLO) == 2


def test_a_restarted_coordinator_reaches_a_silent_node_with_what_is_not_stale(net):
    net.meet().restart(COORDINATOR)
    net.send(COORDINATOR, "north")
    net.flying.clear()
    net.now_s += coordinator_end.HELD_S + 1
    fresh = net.send(COORDINATOR, "north")
    assert net.settle().heard[COORDINATOR, "north"] == [HELLO, HELLO, fresh]


def test_a_node_gets_its_place_back_from_a_second_agent_with_its_key(net):
    net.meet().passes("north", COORDINATOR)
    first = net.ends["north"]
    net.restart("north")
    net.meet().ends["north"] = first
    assert net.meet().passes(COORDINATOR, "north")


@pytest.mark.parametrize("way", [("north", COORDINATOR), (COORDINATOR, "north")])
def test_a_counter_that_runs_out_brings_new_keys(net, way, monkeypatch):
    monkeypatch.setattr(session, "MAX_MESSAGES", 4)
    net.meet()
    assert sum(net.passes(*way) for _ in range(10)) >= 8
    assert max(frame[5] for *_, frame in net.carried if type_of(frame) is Frame.DATA) == 3


@pytest.mark.parametrize("name", [COORDINATOR, "north"])
@pytest.mark.parametrize("holder", ["@broker", "south", "foreign", "minted", "other trial"])
def test_no_other_key_passes_for_an_end(net, ours, impostors, name, holder, caplog, monkeypatch):
    others = {holder: it[name] for holder, it in impostors.items()} | {"other trial": ours[name]._replace(fleet="b")}
    net.identities[name] = (ours | others)[holder]
    with monkeypatch.context() as patch:  # an impostor would not check its own name
        patch.setattr(keys, "names_in", lambda _certificate: [COORDINATOR])
        net.restart(name)
    assert not (net.meet().passes("north", COORDINATOR) or net.passes(COORDINATOR, "north"))
    assert not any(net.heard.values())
    assert "certificate" in caplog.text or "its keys are for" in caplog.text


def test_a_coordinator_with_a_nodes_certificate_is_bad_input(ours):
    with pytest.raises(InputError, match=r"cert_file = .* is for \['north'\].*Use the coordinator.crt"):
        CoordinatorEnd(ours["north"])


@pytest.mark.parametrize("data", [HELLO, b"\1" + HELLO[1:], b"\3\0" + bytes(40), b""])
def test_an_unsealed_message_is_never_delivered(net, data):
    for _ in ("with no session", "with one"):
        for way in (("north", COORDINATOR), (COORDINATOR, "north")):
            opened = net.deliver(*way, data)
            assert opened.unsealed and opened.payload is None
        net.meet()


def test_requests_in_made_up_names_are_bounded_and_end_no_session(net, monkeypatch):
    monkeypatch.setattr(coordinator_end, "MAX_HANDSHAKES", 5)
    end = net.meet().ends[COORDINATOR]
    for name in ("north", *map(str, range(20))):
        end.open(name, Frame.REQUEST.pack(bytes(8)), 0)
    assert len(end._answers) == 5
    assert net.passes("north", COORDINATOR) and net.passes(COORDINATOR, "north")


_MEET_IN_1970 = """
import sys, time
from sunfed.sealing.handshake import CoordinatorHandshake, Identity, NodeHandshake
coordinator = CoordinatorHandshake(Identity(*sys.argv[1:5]).context(is_node=False), "fleet", "north")
node = NodeHandshake(Identity(*sys.argv[5:]).context(is_node=True), "fleet", "north", coordinator.client_hello)
coordinator.read_certificate(node.server_flight)
session, flight = coordinator.grant()
print(time.gmtime().tm_year, session.open(node.finish(flight).seal(b"heard")), "cryptography" in sys.modules)
"""


@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
def test_the_ends_meet_in_1970(ours):
    command = ["faketime", "1970-01-01 00:00:20 UTC", sys.executable, "-c", _MEET_IN_1970]
    said = subprocess.check_output([*command, *ours[COORDINATOR], *ours["north"]], text=True, timeout=60)
    assert said == "1970 b'heard' False\n"
