"""Gives each peer an environment of its own, and runs commands where nothing can call out. Linux only."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ENVIRONMENTS = Path.home() / ".cache" / "sunfed" / "peers"
REQUIREMENTS = {"torch": [], "pfl": ["pfl[pytorch]==0.6.0"], "flower": ["flwr[simulation]==1.42.0"]}
# Ray would lower its workers' priority, which starves them on a busy machine.
SETTINGS = {
    "RAY_worker_niceness": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# Ray asks cloud metadata addresses where it is when it starts, and Flower leaves servers running. In these
# namespaces there is only loopback, and every process ends with the first.
_AS_ROOT = ["--map-root-user"] if os.geteuid() != 0 else []
_UNSHARE = ["unshare", *_AS_ROOT, "--net", "--pid", "--kill-child", "--mount-proc"]


def sealed(command: list) -> list[str]:
    return [*_UNSHARE, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh", *map(str, command)]


def require_namespaces() -> None:
    try:
        subprocess.run(sealed(["true"]), check=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"Skipped: this needs `unshare` and `ip` to make a network namespace ({error}).")


def seal_this_script() -> None:
    """Start the running script again inside the namespaces, unless this is that second start."""
    if os.environ.get("SUNFED_SEALED") == "1" and os.getppid() <= 1:
        return
    require_namespaces()
    command = sealed([sys.executable, *sys.argv])
    os.execvpe(command[0], command, os.environ | SETTINGS | {"SUNFED_SEALED": "1"})


def environment(name: str, root: Path) -> Path:
    """Return the folder of a peer's programs. It borrows this environment's torch, so that all use one build."""
    folder, ready = root / name, root / name / "ready"
    if not ready.exists() or ready.read_text() != str(REQUIREMENTS[name]):
        print(f"Setting up {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=bool(REQUIREMENTS[name]))
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")  # searched after its own
        if REQUIREMENTS[name]:
            install = ["install", "--quiet", "--disable-pip-version-check", "--no-warn-conflicts", *REQUIREMENTS[name]]
            subprocess.run([folder / "bin" / "python", "-m", "pip", *install], check=True, timeout=900)
        ready.write_text(str(REQUIREMENTS[name]))
    return folder / "bin"
