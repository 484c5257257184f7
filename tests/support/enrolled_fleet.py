import queue
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from sunfed.config.loader import read_toml, validate
from sunfed.service.mqtt import BrokerSettings, Link
from sunfed_cli.main import main
from sunfed_coordinator.enrolment.fleet_folder import Fleet

PATIENCE_S = 30


class Broker:
    """A Mosquitto of the test's own."""

    def __init__(self, *command, **options):
        self.child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._follow, daemon=True)
        self._reader.start()
        self.wait_for(" running")

    def _follow(self):
        for line in self.child.stderr:
            self._lines.put(line)
        self._lines.put(None)

    def wait_for(self, words):
        seen = [""]
        while words not in seen[-1]:
            seen.append(self._lines.get(timeout=PATIENCE_S))
            assert seen[-1] is not None, seen

    def close(self):
        self.child.kill()
        self.child.wait()
        self._reader.join()
        self.child.stderr.close()


class End:
    """A link that collects what it hears."""

    def __init__(self, settings, name):
        self._heard, self._ready = queue.SimpleQueue(), threading.Semaphore(0)
        self.link = Link(settings, name, lambda *message: self._heard.put(message), self._ready.release)
        self.send = self.link.send

    def next(self):
        return self._heard.get(timeout=PATIENCE_S)

    def connected(self):
        assert self._ready.acquire(timeout=PATIENCE_S), self.link.fault
        return self


@pytest.fixture
def resources():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def sunfed(monkeypatch, capsys):
    """Runs the command in this process, and returns its status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sunfed", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code or 0, "".join(capsys.readouterr())

    return run


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def fleet(tmp_path, sunfed, port):
    """With the nodes `north` and `south`."""
    folder = tmp_path / "our fleet"
    assert sunfed("init", folder, "--port", port)[0] == 0
    for node in ("north", "south"):
        assert sunfed("enroll", node, "--fleet", folder, "--power", "mains")[0] == 0
    return Fleet(folder)


@pytest.fixture
def address(fleet):
    """The broker settings in a node's folder or, without a name, in the coordinator's."""

    def read(node=None):
        path = fleet.folder / "nodes" / node / "agent.toml" if node else fleet.config
        return validate(BrokerSettings, read_toml(path)["broker"], path)

    return read


@pytest.fixture
def start_broker(resources):
    mosquitto = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
    if not mosquitto:
        pytest.skip("needs Mosquitto")

    def start(config, **options):
        broker = Broker(mosquitto, "-c", config, **options)
        resources.callback(broker.close)
        return broker

    return start


@pytest.fixture
def broker(fleet, start_broker):
    return start_broker(fleet.folder / "mosquitto.conf")


@pytest.fixture
def dial(resources, monkeypatch):
    monkeypatch.setattr("sunfed.service.mqtt.FIRST_RETRY_S", 0.02)

    def start(settings, name):
        end = End(settings, name)
        end.link.start()
        resources.callback(end.link.close)
        return end

    return start
