"""Starts a broker on loopback, a coordinator and agents as real processes, and reads what they store."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
import tomli_w

from sunfed.config.loader import merge, read_toml
from sunfed.storage.store import FILE_NAME, Store
from sunfed_coordinator.enrolment.fleet_folder import Fleet

MOSQUITTO = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin:/usr/local/sbin")
needs_mosquitto = pytest.mark.skipif(not MOSQUITTO, reason="Mosquitto is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Processes:
    """Use it in a `with`, which ends every process that it started. Each has FOLDER/NAME/ and a log there.

    `preludes[NAME]` is Python that a service runs before its command, to plant a fault or to shorten a wait.
    """

    def __init__(self, folder):
        self.folder, self.port, self.running = Path(folder), free_port(), {}
        self.preludes, self.commands = {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self.running):
            self.kill(name)

    def broker(self):
        (self.folder / "broker").mkdir(exist_ok=True)
        config = self.folder / "broker" / "mosquitto.conf"
        config.write_text(f"listener {self.port} 127.0.0.1\nallow_anonymous true\n")
        return self.start("broker", [MOSQUITTO, "-c", str(config)])

    def coordinator(self, **settings):
        return self._service("coordinator", "coordinator", settings)

    def agent(self, name, **settings):
        defaults = {"name": name, "budget": {"pause_s": 0}, "power": settings.pop("power", {"source": "mains"})}
        return self._service("agent", name, merge(defaults, settings))

    def start(self, name, command=None):
        """With no command, start it again as it was."""
        self.commands[name] = command or self.commands[name]
        with (self.folder / name / "log").open("ab") as log:
            self.running[name] = subprocess.Popen(self.commands[name], stdout=log, stderr=log, start_new_session=True)
        return self.running[name]

    def kill(self, name):
        """Its children go in the same instant, as in a power cut."""
        process = self.running.pop(name)
        if process.returncode is None:  # once it has been waited for, its number may be another's
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def history(self, name, kind, owner=None):
        """The rows of one kind that a service has committed."""
        if not (self.folder / name / "state" / FILE_NAME).exists():
            return []
        with closing(Store(self.folder / name / "state")) as store:
            return [row.record for row in store.history(kind) if owner in (None, row.owner)]

    def wait_for(self, condition, patience_s=120, detail=str):
        deadline_s = time.monotonic() + patience_s
        while not (outcome := condition()):
            if time.monotonic() > deadline_s:
                logs = (f"--- {name}\n{self.log(name)[-2000:]}" for name in self.running)
                pytest.fail("\n".join([str(detail()), *logs]))
            time.sleep(0.1)
        return outcome

    def _service(self, command, name, settings):
        config = self.folder / name / f"{command}.toml"
        config.parent.mkdir(exist_ok=True)
        config.write_text(tomli_w.dumps(merge({"broker": {"port": self.port}, "compute": {"threads": 1}}, settings)))
        return self._run(command, name, config)

    def _run(self, command, name, config):
        entry = ["-m", "sunfed_cli"]
        if name in self.preludes:
            entry = ["-c", f"{self.preludes[name]}\nfrom sunfed_cli.main import main\nmain()"]
        return self.start(name, [sys.executable, *entry, command, "--config", str(config)])


class EnrolledProcesses(Processes):
    """The same over mutual TLS, with the files that `sunfed init` and `sunfed enroll` write."""

    def __init__(self, folder):
        super().__init__(folder)
        self.fleet = Fleet(self.folder / "fleet")
        self.fleet.create("127.0.0.1", self.port, {})

    def broker(self):
        (self.folder / "broker").mkdir(exist_ok=True)
        return self.start("broker", [MOSQUITTO, "-c", str(self.fleet.folder / "mosquitto.conf")])

    def _service(self, command, name, settings):
        config = self.fleet.config if command == "coordinator" else self.fleet.folder / "nodes" / name / "agent.toml"
        if not config.exists():
            self.fleet.enroll(name, {}, lambda _table: None)
        (self.folder / name).mkdir(exist_ok=True)
        ours = {"state_dir": str(self.folder / name / "state"), "compute": {"threads": 1}}
        config.write_text(tomli_w.dumps(merge(merge(read_toml(config), ours), settings)))
        return self._run(command, name, config)
