"""Makes the archives of one release, by running that release. They are made once, and never again.

    cd tests && python system/released/make_archives.py 0.2.0 /path/to/python-with-that-release

The snippets below name that release's modules, so a later release needs them brought up to date.
"""

import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import msgpack
import tomli_w
from paho.mqtt import publish

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from support.fake_devices import RIG, Pty, monitor, write_board  # noqa: E402
from support.fleet_processes import Processes  # noqa: E402

TASK = {"name": "clusters_task:task", "dirichlet": 1.0}
COURSE = {"head_steps": 4, "head_rate": 0.02, "patience": 1, "min_gain": 1}
SUNNY = {"solar": {"start": "06-01"}, "compute": {"threads": 1}}
URBAN = SUNNY | {"days": 3, "task": {"name": "urban", "samples": 600, "dirichlet": 1.0}}
FEDAVG = URBAN | {"method": "energy-adaptive", "fleet": {"nodes": 2, "work_scale": 1000}}
PRETRAINED = SUNNY | {"days": 1, "task": TASK, "fleet": {"nodes": 2, "start_charge": 1}}
PRETRAINED["course"] = COURSE | {"head_steps": 10, "patience": 2}
STATES = ("coordinator", "pole", "roof")

INTERRUPT = """
from sunfed_emulator import fleet
observe, fleet.SAVE_EVERY_S = fleet.Fleet._observe, -1
def interrupt(self, row):
    observe(self, row)
    if self.latest and self.latest.number > {rounds}:
        raise KeyboardInterrupt
fleet.Fleet._observe = interrupt
"""
REVOKE = "import pathlib; from sunfed_coordinator import orders; orders.revoke(pathlib.Path('state'), 'stolen')"
MAIN = "from sunfed_cli.main import main; main()"


class ReleasedProcesses(Processes):
    def __init__(self, folder, python):
        super().__init__(folder)
        self.python = python

    def _run(self, command, name, config):
        shutil.copy(HERE.parents[1] / "support" / "clusters_task.py", config.parent)
        entry = f"import os; os.chdir({str(config.parent)!r}); {MAIN}"
        return self.start(name, [self.python, "-c", entry, command, "--config", str(config)])

    def state(self, name):
        if not (path := self.folder / name / "state" / "store.sqlite").exists():
            return {}
        with closing(sqlite3.connect(path)) as db:
            return {key: msgpack.unpackb(value) for key, value in db.execute("SELECT key, value FROM state")}

    def has(self, name, prefix):
        return sum(key.startswith(prefix) for key in self.state(name))


def pack(folder, path):
    """Leaves out what is large and is made again: the report, and the engines' files."""
    for store in folder.rglob("store.sqlite"):
        with closing(sqlite3.connect(store)) as db:
            db.execute("VACUUM")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for file in sorted(folder.rglob("*")):
            parts = file.relative_to(folder).parts
            if file.is_file() and file.name != "report.html" and ("work" not in parts or "features" in parts):
                if tempfile.gettempdir().encode() in file.read_bytes():
                    raise SystemExit(f"{file} holds a path of this machine")
                archive.write(file, "/".join(parts))


def emulated(python, folder, scenario, rounds=None):
    folder.mkdir()
    shutil.copy(HERE.parents[1] / "support" / "clusters_task.py", folder)
    (folder / "scenario.toml").write_text(tomli_w.dumps(scenario))
    prelude = INTERRUPT.format(rounds=rounds) if rounds else ""
    command = [python, "-c", prelude + MAIN, "emulate", "scenario.toml", "--out", "run"]
    subprocess.run(command, cwd=folder, check=not rounds)
    return folder / "run"


def field(python, folder):
    """Cuts a fleet's power while it trains the head: one node's update is stored, and the other's is awaited."""
    folder.mkdir()
    power = RIG | {"system_root": write_board(folder / "board"), "poll_s": 0.2}
    with (
        closing(Pty(folder / "shunt").repeat(monitor(13.35, 1, 980), 0.05)) as shunt,
        ReleasedProcesses(folder, python) as fleet,
    ):
        fleet.broker()
        fleet.coordinator(task=TASK, course=COURSE, round={"first_nodes": 2}, page={"enabled": False})
        budget = {"rest_s": 1, "pause_s": 1}
        power["monitor"] = f"vedirect:{shunt.path}"
        fleet.agent("pole", task=TASK, shard={"index": 0, "of": 2}, power=power, budget=budget)
        fleet.agent("roof", task=TASK, shard={"index": 1, "of": 2}, budget=budget)
        fleet.wait_for(lambda: fleet.state("coordinator").get("state", {}).get("round", 0) >= 4, 300)
        fleet.wait_for(lambda: not fleet.state("coordinator")["state"]["open"])
        fleet.wait_for(lambda: fleet.state("roof")["state"]["duty"], 300)
        fleet.running["roof"].send_signal(signal.SIGSTOP)
        fleet.wait_for(lambda: fleet.has("coordinator", "pending/"))
        subprocess.run([python, "-c", REVOKE], cwd=folder / "coordinator", check=True)
        publish.single("sunfed/fleet/up/mast", b"\x09from a later release", port=fleet.port, hostname="127.0.0.1")
        fleet.wait_for(lambda: fleet.has("coordinator", "stranger/"))
        fleet.wait_for(lambda: all(len(list((folder / name / "state/spare").iterdir())) > 2 for name in STATES[:2]))
        fleet.wait_for(lambda: fleet.has("pole", "outbox/"))  # after five turns in a row, reports are held back
    for name in STATES:
        shutil.copytree(folder / name / "state", folder / "kept" / name / "state")
    return folder / "kept"


def main(release, python, *only):
    makers = {
        "finished": lambda folder: emulated(python, folder, FEDAVG),
        "unfinished": lambda folder: emulated(python, folder, FEDAVG, rounds=2),
        "pretrained": lambda folder: emulated(python, folder, PRETRAINED, rounds=16),
        "field": lambda folder: field(python, folder),
    }
    for name in only or makers:
        with tempfile.TemporaryDirectory() as scratch:
            pack(makers[name](Path(scratch, name)), HERE / f"{name}-{release}.zip")


if __name__ == "__main__":
    main(*sys.argv[1:])
