"""Memory and CPU of a Flower SuperNode that is connected and has nothing to do.

python benchmarks/peers/flower_idle.py [--seconds 60]
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import harness
import psutil

PATIENCE_S, SETTLE_S = 180, 10


def family(process: subprocess.Popen) -> list[psutil.Process]:
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def cpu_s(process: subprocess.Popen) -> float:
    return sum(sum(member.cpu_times()[:4]) for member in family(process))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--environments", type=Path, default=harness.ENVIRONMENTS)
    arguments = parser.parse_args()
    programs = harness.environment("flower", arguments.environments)
    harness.seal_this_script()  # the servers end with it
    with tempfile.TemporaryDirectory() as home, Path(home, "log").open("w+") as log:
        env = os.environ | {"FLWR_HOME": home, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        output = {"env": env, "stdout": log, "stderr": log}
        subprocess.Popen(["flower-superlink", "--insecure"], **output)
        node = subprocess.Popen(["flower-supernode", "--insecure"], **output)
        deadline_s = time.monotonic() + PATIENCE_S
        while "SuperNode ID" not in (said := Path(log.name).read_text()):
            if node.poll() is not None or time.monotonic() > deadline_s:
                raise SystemExit(f"The SuperNode did not connect:\n{said}")
            time.sleep(1)
        time.sleep(SETTLE_S)
        before_s = cpu_s(node)
        time.sleep(arguments.seconds)
        share, memory = (cpu_s(node) - before_s) / arguments.seconds, [p.memory_full_info() for p in family(node)]
    print(
        f"An idle Flower SuperNode ({len(memory)} processes): {sum(m.rss for m in memory) / 1e6:.0f} MB resident, "
        f"{sum(m.pss for m in memory) / 1e6:.0f} MB proportional, {share:.2%} of a core"
    )


if __name__ == "__main__":
    main()
