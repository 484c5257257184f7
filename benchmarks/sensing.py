"""What reading hwmon and a VE.Direct stream costs an idle agent: `python benchmarks/sensing.py [SECONDS]`."""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import fake_devices

# The same process without a sensor is the peer.
CHILD = """
import pathlib, sys, time
import sunfed_agent.service
from sunfed_agent.power.settings import PowerSettings
settings = PowerSettings.model_validate_json(sys.argv[1])
if settings.source == "battery":
    from sunfed_agent.power.battery_sensor import Battery
    Battery(settings, pathlib.Path(settings.system_root)).catch_up()
print(flush=True)
before_s = time.process_time()
time.sleep(float(sys.argv[2]))
print(time.process_time() - before_s, flush=True)
sys.stdin.read()
"""


def main(span_s: float) -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        closing(fake_devices.Pty(Path(name, "a"))) as victron,
        closing(fake_devices.Pty(Path(name, "b"))) as renogy,
    ):
        victron.repeat(fake_devices.mppt(13.3, 1), every_s=1)
        fake_devices.serve_modbus(renogy, 3, dict.fromkeys(range(0x100, 0x123), 0) | {0x101: 133})
        root, children = fake_devices.write_board(Path(name)), {}
        for label, settings in {
            "no sensor": fake_devices.PowerSettings(source="mains"),
            "hwmon and VE.Direct": fake_devices.rig_settings(system_root=root, controller=f"vedirect:{victron.path}"),
            "hwmon and Modbus": fake_devices.rig_settings(system_root=root, controller=f"renogy:{renogy.path}"),
        }.items():
            command = [sys.executable, "-c", CHILD, settings.model_dump_json(), str(span_s)]
            children[label] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        time.sleep(span_s)
        for label, child in children.items():
            with child:
                child.stdout.readline()
                share, megabytes = (
                    float(child.stdout.readline()) / span_s,
                    psutil.Process(child.pid).memory_info().rss / 1e6,
                )
            print(f"{label:20} {megabytes:5.1f} MB {share:8.3%} of a core")


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 60)
