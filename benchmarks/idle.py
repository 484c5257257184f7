"""What the real agent costs while it has nothing to do: `python benchmarks/idle.py [SECONDS]`.

It reads a fake hwmon tree and a VE.Direct pty, and talks to a coordinator over TLS. A second agent lives through the
same at many times the speed, which gives the bytes written in a day.
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from sunfed.units import DAY_S
from support import fake_devices
from support.fleet_processes import EnrolledProcesses

SPEED = 120
HURRIED = f"""
import sunfed.storage.state_dir, sunfed.service.loop, sunfed_agent.power.gauge.persistence as gauge
class Clock(sunfed.storage.state_dir.Clock):
    def now_s(self): return super().now_s() + {SPEED - 1} * (sunfed.clock.time.monotonic() - start_s)
    def catch_up(self): return 0
start_s, sunfed.storage.state_dir.Clock = sunfed.clock.time.monotonic(), Clock
sunfed.service.loop.LONGEST_WAIT_S /= {SPEED}
gauge.SAVE_EVERY_S /= {SPEED}
"""


def cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def main(span_s: float) -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        EnrolledProcesses(name) as fleet,
        closing(fake_devices.Pty(Path(name, "a"))) as first,
        closing(fake_devices.Pty(Path(name, "b"))) as second,
    ):
        fleet.broker()
        fleet.coordinator()
        fleet.preludes["hurried"] = HURRIED
        agents = []
        for node, shunt in (("idle", first), ("hurried", second)):
            shunt.repeat(fake_devices.monitor(13.1, -0.5, 600), every_s=1)  # too little charge to train on
            rig = {"system_root": fake_devices.write_board(Path(name, "board")), "monitor": f"vedirect:{shunt.path}"}
            agents.append(psutil.Process(fleet.agent(node, power=fake_devices.RIG | rig, budget={"pause_s": 10}).pid))
        idle, hurried = agents
        fleet.wait_for(lambda: "The coordinator answers" in fleet.log("idle"))
        time.sleep(5)
        fleet.wait_for(lambda: not idle.children() and not hurried.children())  # the worker leaves by itself

        start_cpu_s, start_bytes, most_bytes = cpu_s(idle), hurried.io_counters().write_bytes, 0
        for _ in range(round(span_s)):
            time.sleep(1)
            most_bytes = max(most_bytes, sum(it.memory_info().rss for it in [idle, *idle.children(recursive=True)]))
        share = (cpu_s(idle) - start_cpu_s) / span_s
        daily_bytes = (hurried.io_counters().write_bytes - start_bytes) * DAY_S / (SPEED * span_s)
        print(f"idle agent with its children: {most_bytes / 1e6:.1f} MB, {share:.3%} of a core over {span_s:.0f} s")
        print(f"written: {daily_bytes / 1e6:.1f} MB a day, from {SPEED * span_s / 3600:.1f} hours at {SPEED} times")


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 300)
