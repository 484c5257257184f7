"""Who gets what from a real Mosquitto, started from the files of `sunfed init`.

Silence is shown by order, not by waiting: a marker is sent after the forbidden message, and must arrive first.
"""

import os
import queue
import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import paho.mqtt.client as mqtt
import pytest

from sunfed.protocol.frames import MAX_FRAME_BYTES
from sunfed.protocol.messages import COORDINATOR, MAX_MESSAGE_BYTES
from sunfed_coordinator.enrolment.fleet_folder import Fleet

needs_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="changes user")


class Plain:
    """A client that is free to name any topic, user and client id."""

    def __init__(self, settings, resources, identity=True, claim=""):
        self.events = queue.SimpleQueue()
        client = self.client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, claim, reconnect_on_failure=False)
        if settings.tls:
            context = ssl.create_default_context(cafile=settings.tls.ca_file)
            if identity:
                context.load_cert_chain(settings.tls.cert_file, settings.tls.key_file)
            client.tls_set_context(context)
        client.username_pw_set(claim or None)
        client.on_connect = lambda _c, _d, _f, reason, _p: client.subscribe([("#", 0), ("$SYS/#", 0)])
        client.on_subscribe = lambda *_: self.events.put("admitted")
        client.on_disconnect = lambda *_: self.events.put("refused")
        client.on_message = lambda _c, _d, message: self.events.put(message.payload)
        client.connect(settings.host, settings.port)
        client.loop_start()
        resources.callback(client.loop_stop)
        resources.callback(client.disconnect)
        self.outcome = self.next()

    def next(self):
        return self.events.get(timeout=30)

    def publish(self, topic, payload):
        sent = self.client.publish(topic, payload, qos=1)
        sent.wait_for_publish(30)
        assert sent.is_published()


def test_both_ends_exchange_the_largest_message(broker, address, dial):
    coordinator, north = dial(address(), COORDINATOR).connected(), dial(address("north"), "north").connected()
    largest = os.urandom(MAX_FRAME_BYTES)
    north.send(COORDINATOR, largest)
    assert coordinator.next() == ("north", largest)
    coordinator.send("north", largest)
    assert north.next() == (COORDINATOR, largest)


def test_an_oversized_packet_ends_the_connection(broker, address, resources):
    north = Plain(address("north"), resources)
    north.client.publish("sunfed/fleet/up/north", bytes(3 * MAX_MESSAGE_BYTES))
    assert (north.outcome, north.next()) == ("admitted", "refused")


def test_no_certificate_and_a_foreign_one_are_refused(broker, address, resources, tmp_path):
    other = Fleet(tmp_path / "other")
    other.create("127.0.0.1", 1, {})
    folder, ours = other.enroll("north", {}, lambda _: None), address("north")
    foreign = ours.tls.changed(cert_file=folder / "node.crt", key_file=folder / "node.key")
    assert Plain(ours.changed(tls=None), resources).outcome == "refused"
    assert Plain(ours, resources, identity=False, claim="north").outcome == "refused"
    assert Plain(ours.changed(tls=foreign), resources).outcome == "refused"
    assert Plain(ours, resources).outcome == "admitted"


@pytest.mark.parametrize("claim", ["south", COORDINATOR])
def test_a_node_can_neither_read_nor_write_as_another(broker, address, dial, resources, claim):
    coordinator, south = dial(address(), COORDINATOR).connected(), dial(address("south"), "south").connected()
    north = Plain(address("north"), resources, claim=claim)
    for topic in ("up/south", "down/south", "down/north", "up/north/south"):
        north.publish(f"sunfed/fleet/{topic}", b"forged")
    south.send(COORDINATOR, b"south's update")
    assert coordinator.next() == ("south", b"south's update")
    coordinator.send("south", b"for south")
    coordinator.send("north", b"for north")
    assert south.next() == (COORDINATOR, b"for south")
    assert north.next() == b"for north"


def test_revoking_cuts_off_a_connected_node_and_no_other(fleet, broker, address, dial, resources, sunfed):
    coordinator, south = dial(address(), COORDINATOR).connected(), dial(address("south"), "south").connected()
    north = Plain(address("north"), resources)
    north.publish("sunfed/fleet/up/north", b"before")
    assert coordinator.next() == ("north", b"before")

    status, said = sunfed("revoke", "north", "--fleet", fleet.folder)
    assert status == 0 and "told to reload" in said
    broker.wait_for("Reloading config")

    north.publish("sunfed/fleet/up/north", b"after")
    south.send(COORDINATOR, b"marker")
    assert coordinator.next() == ("south", b"marker")
    coordinator.send("north", b"the model")
    coordinator.send("south", b"marker")
    assert south.next() == (COORDINATOR, b"marker")
    north.publish("sunfed/fleet/up/north", b"its acknowledgement comes after anything that was forwarded")
    assert north.events.empty()
    assert Plain(address("north"), resources).outcome == "refused"
    assert Plain(address("south"), resources).outcome == "admitted"


def test_a_broker_elsewhere_needs_only_its_folder(fleet, start_broker, address, resources, sunfed, tmp_path):
    remote = shutil.copytree(fleet.broker, tmp_path / "remote")
    assert [path.name for path in remote.iterdir() if b"PRIVATE KEY" in path.read_bytes()] == ["broker.key"]
    if os.geteuid() == 0:  # the folder's owner would start it
        with (remote / "mosquitto.conf").open("a") as config:
            config.write("user root\n")
    broker = start_broker("mosquitto.conf", cwd=remote)
    assert Plain(address("north"), resources).outcome == "admitted"

    status, said = sunfed("revoke", "north", "--fleet", fleet.folder)
    assert status == 0 and "lets the node connect, to no effect, until" in said
    for name in ("topics.acl", "revoked.crl"):
        assert str(fleet.broker / name) in said
        shutil.copy(fleet.broker / name, remote)
    broker.child.send_signal(1)
    broker.wait_for("Reloading config")
    assert Plain(address("north"), resources).outcome == "refused"


def test_a_stale_pid_file_signals_nobody(fleet):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        (fleet.broker / "mosquitto.pid").write_text(str(bystander.pid))
        assert not fleet.revoke("north")
    assert bystander.returncode == 0


@needs_root
@pytest.mark.parametrize("starter", ["root", "nobody"])
def test_a_users_fleet_starts_as_that_user_or_as_root(fleet, start_broker, resources, address, starter):
    moved = Path(resources.enter_context(tempfile.TemporaryDirectory()))
    shutil.copytree(fleet.folder, moved, dirs_exist_ok=True)
    shutil.chown(moved / "broker", "nobody")
    Fleet(moved).update(None, None)
    for path in (moved, *moved.rglob("*")):
        shutil.chown(path, "nobody")
    broker = start_broker(moved / "mosquitto.conf", user=starter)
    assert "\nUid:\t0\t" not in Path(f"/proc/{broker.child.pid}/status").read_text()
    assert Plain(address("north"), resources).outcome == "admitted"


@pytest.mark.parametrize("time_s", [1, 200 * 366 * 86400])
def test_certificates_and_the_revocation_list_hold_at_any_date(fleet, time_s):
    def verify(path, purpose):
        options = ["-x509_strict", "-attime", str(time_s), "-purpose", purpose, "-crl_check"]
        trust = ["-CAfile", fleet.folder / "ca.crt", "-CRLfile", fleet.broker / "revoked.crl"]
        return subprocess.run(["openssl", "verify", *options, *trust, path], capture_output=True).returncode == 0

    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    fleet.revoke("south")
    assert verify(fleet.broker / "broker.crt", "sslserver")
    assert verify(fleet.folder / "nodes/north/node.crt", "sslclient")
    assert not verify(fleet.folder / "nodes/north/node.crt", "sslserver")
    assert not verify(fleet.folder / "nodes/south/node.crt", "sslclient")


_BOOT_IN_1970 = """
import sys, threading, time
from sunfed.service.mqtt import BrokerSettings, Link
ready = threading.Event()
link = Link(BrokerSettings.model_validate_json(sys.argv[1]), "north", print, ready.set)
link.start()
while not (ready.is_set() or link.fault):
    pass
print(time.gmtime().tm_year, link.fault or "connected")
"""


@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
def test_a_board_that_boots_in_1970_connects_and_still_verifies(broker, address, tmp_path):
    def boot(settings):
        command = ["faketime", "1970-01-01 00:00:20 UTC", sys.executable, "-c", _BOOT_IN_1970]
        return subprocess.run([*command, settings.model_dump_json()], capture_output=True, text=True, timeout=60).stdout

    ours = address("north")
    assert boot(ours) == "1970 connected\n"
    Fleet(tmp_path / "other").create("127.0.0.1", 1, {})
    distrustful = ours.changed(tls=ours.tls.changed(ca_file=str(tmp_path / "other/ca.crt")))
    assert boot(distrustful).startswith("1970 [SSL: CERTIFICATE_VERIFY_FAILED]")
