"""Starts a broker on loopback, a coordinator and agents as real processes, and reads what they store."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import tomli_w

from sunfed.settings import merge
from sunfed.store import FILE_NAME, Store

MOSQUITTO = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin:/usr/local/sbin")
needs_mosquitto = pytest.mark.skipif(not MOSQUITTO, reason="Mosquitto is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Processes:
    """Use it in a `with`, which ends every process that it started. Each has FOLDER/NAME/ and a log there."""

    def __init__(self, folder):
        self.folder, self.port, self.running = Path(folder), free_port(), {}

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

    def start(self, name, command):
        with (self.folder / name / "log").open("ab") as log:
            self.running[name] = subprocess.Popen(command, stdout=log, stderr=log)
        return self.running[name]

    def kill(self, name):
        process = self.running.pop(name)
        process.kill()
        process.wait()

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def history(self, name, kind):
        """The rows of one kind that a service has committed."""
        if not (self.folder / name / "state" / FILE_NAME).exists():
            return []
        with closing(Store(self.folder / name / "state")) as store:
            return [row.record for row in store.history(kind)]

    def wait_for(self, condition, patience_s=120):
        deadline_s = time.monotonic() + patience_s
        while not (outcome := condition()):
            if time.monotonic() > deadline_s:
                pytest.fail("\n".join(f"--- {name}\n{self.log(name)[-2000:]}" for name in self.running))
            time.sleep(0.2)
        return outcome

    def _service(self, command, name, settings):
        config = self.folder / name / f"{command}.toml"
        config.parent.mkdir(exist_ok=True)
        config.write_text(tomli_w.dumps(merge({"broker": {"port": self.port}, "compute": {"threads": 1}}, settings)))
        return self.start(name, [sys.executable, "-m", "sunfed_cli", command, "--config", str(config)])
