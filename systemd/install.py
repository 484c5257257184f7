#!/usr/bin/python3
"""Installs or upgrades sunfed on this board, or in a root filesystem that is to be flashed.

Each release is a virtual environment of its own that sees the system's packages. One link says which release runs,
so a failed or interrupted build changes nothing, and going back is moving that link. Keys and state lie elsewhere.
"""

import argparse
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

PYTHON = "/usr/bin/python3"  # the one that JetPack's builds are for
KEPT = ("torch", "torchvision", "numpy", "tensorrt")
# pip would satisfy their need for torch with a build that cannot use this GPU.
WITHOUT_DEPENDENCIES = ("timm>=1.0.15", "torch-pruning>=1.5")
BESIDE_THEM = ("huggingface_hub", "pyyaml")
SERVICES = {
    "sunfed-agent.service": "etc/sunfed/agent.toml",
    "sunfed-coordinator.service": "var/lib/sunfed-fleet/coordinator.toml",
}
READY_S = 200  # above the units' own TimeoutStartSec
SETTLE_S = 15

_VERSIONS = """
import json, sys
from importlib.metadata import distributions, version
present = {(each.metadata["Name"] or "").lower() for each in distributions()}
print(json.dumps({name: version(name) for name in sys.argv[1:] if name in present}))
"""
# The mounts are private to this process, so none can be left behind in the image.
_ENTER = """
root=$1 source=$2 installer=$3 resolver=$4 name=$5; shift 5
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount -t tmpfs tmpfs "$root/run"
mkdir -p "$root/run/source" "$(dirname "$resolver")"
if [ -d "$source" ]; then mkdir "$root/run/source/$name"; else touch "$root/run/source/$name"; fi
mount --bind -o ro "$source" "$root/run/source/$name"
[ -e "$resolver" ] || touch "$resolver"
mount --bind -o ro /etc/resolv.conf "$resolver"
cp "$installer" "$root/run/install.py"
exec chroot "$root" /usr/bin/python3 /run/install.py "/run/source/$name" --no-start "$@"
"""


class InstallError(Exception):
    """Its text says what happened and what to do."""


def run(*command: object, timeout_s: float | None = None) -> None:
    subprocess.run([str(part) for part in command], check=True, timeout=timeout_s)


def ask(*command: object) -> str:
    return subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def versions(python: object) -> dict[str, str]:
    return json.loads(ask(python, "-I", "-c", _VERSIONS, *KEPT))


def pins(system: dict[str, str], is_jetpack_6: bool) -> dict[str, str]:
    """The versions that pip may not move. Ubuntu 22.04's NumPy is too old, and JetPack 6's torch needs NumPy 1."""
    pinned = dict(system)
    if tuple(int(part) for part in system.get("numpy", "0.0").split(".")[:2]) < (1, 26):
        pinned.pop("numpy", None)
        if is_jetpack_6 or "numpy" in system:
            pinned["numpy"] = "1.26.4"
    return pinned


class Installer:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.releases, self.current = root / "opt/sunfed/releases", root / "opt/sunfed/current"

    def install(self, source: Path, coordinator: bool, start: bool) -> None:
        self.releases.mkdir(parents=True, exist_ok=True)
        with (self.releases.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            previous = self.current.resolve() if self.current.exists() else None
            for stale in set(self.releases.resolve().iterdir()) - {previous}:
                shutil.rmtree(stale)
            release = self.releases / str(int(previous.name) + 1 if previous else 1)
            coordinates = coordinator or (self.root / SERVICES["sunfed-coordinator.service"]).exists()
            self.build(release, previous, source, coordinates)
            os.sync()
            # A dropped SSH connection must not leave a release in place that nobody has seen start.
            hang_up = signal.signal(signal.SIGHUP, signal.SIG_IGN)
            try:
                self._adopt(release, previous, start)
            finally:
                signal.signal(signal.SIGHUP, hang_up)

    def build(self, release: Path, previous: Path | None, source: Path, coordinator: bool) -> None:
        minor = ask(PYTHON, "-I", "-c", "import sys; print(sys.version_info.minor)")
        packages = Path(f"lib/python3.{minor}/site-packages")
        pip = (release / "bin/python", "-I", "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
        if previous and (previous / packages).is_dir():
            # Links to what the last release fetched cost neither mobile data nor writes. pip never edits in place.
            run(PYTHON, "-m", "venv", "--system-site-packages", "--without-pip", release)
            shutil.copytree(previous / packages, release / packages, copy_function=os.link, dirs_exist_ok=True)
            run(*pip, "uninstall", "--quiet", "--yes", "sunfed")
        else:
            run(PYTHON, "-m", "venv", "--system-site-packages", release)
        system, is_jetson = versions(PYTHON), (self.root / "etc/nv_tegra_release").exists()
        pinned, constraints = pins(system, is_jetson and minor == "10"), release / "constraints.txt"
        constraints.write_text("".join(f"{name}=={version}\n" for name, version in pinned.items()))
        wanted = [f"{source}[board{',coordinator' if coordinator else ''}]", *BESIDE_THEM]
        if coordinator and not is_jetson:
            wanted += ["torch", "torchvision"]  # on a server, the published builds are the right ones
        run(*pip, "install", "--constraint", constraints, *wanted)
        run(*pip, "install", "--no-deps", *WITHOUT_DEPENDENCIES)
        seen = versions(release / "bin/python")
        if moved := [name for name in pinned if seen.get(name) != pinned[name]]:
            raise InstallError(f"{release} would hide the system's {', '.join(moved)}. Nothing was changed.")
        if not {"torch", "torchvision"} <= seen.keys():
            print(
                f"{PYTHON} lacks torch or torchvision, so this node cannot learn yet. Install the builds for its "
                "JetPack with sudo (the agent cannot see a user's own), then run this again.",
                file=sys.stderr,
            )
        shutil.copy(release / packages / "sunfed_agent/suspend_helper.py", release)
        shutil.copytree(release / packages / "sunfed_data/systemd", release / "systemd")

    def _adopt(self, release: Path, previous: Path | None, start: bool) -> None:
        try:
            self._switch(release)
            if start:
                self._start()
        except (InstallError, subprocess.SubprocessError, OSError, KeyboardInterrupt) as error:
            cause = f"{str(error).rstrip('.') or 'Interrupted'}. See `journalctl -u 'sunfed-*'`."
            if not previous:
                raise InstallError(cause) from error
            self._switch(previous)
            try:
                if start:
                    self._start()
            except InstallError:
                cause += " The release before does not start either, so look at the settings first."
            raise InstallError(f"{cause} Went back to {previous}.") from error

    def _switch(self, release: Path) -> None:
        _link(self.current, release.relative_to(self.current.parent))
        _link(self.root / "usr/local/bin/sunfed", self.current / "bin/sunfed")
        files = release / "systemd"
        for unit in files.glob("sunfed-*"):
            _copy(unit, self.root / "etc/systemd/system" / unit.name)
        for tool, *options in (("sysusers",), ("tmpfiles", "--create")):
            _copy(files / f"{tool}.conf", self.root / f"etc/{tool}.d/sunfed.conf")
            run(f"systemd-{tool}", *options, self.root / f"etc/{tool}.d/sunfed.conf")
        run("systemctl", "--quiet", "enable", "sunfed-provision.service", "sunfed-suspend.socket", *SERVICES)
        os.sync()

    def _start(self) -> None:
        """A service without settings stays asleep until it has some."""
        run("systemctl", "daemon-reload")
        run("systemctl", "start", "sunfed-suspend.socket")
        for unit in (unit for unit, config in SERVICES.items() if (self.root / config).exists()):
            try:
                run("systemctl", "restart", unit, timeout_s=READY_S)  # returns when the service says that it is ready
            except subprocess.SubprocessError as error:
                raise InstallError(f"{unit} never became ready") from error
            show = ("systemctl", "show", "--property=Result,NRestarts", unit)
            before = ask(*show)
            time.sleep(SETTLE_S)
            if ask(*show) != before or "Result=success" not in before:
                raise InstallError(f"{unit} became ready, but failed within {SETTLE_S} s")


def _link(path: Path, target: Path) -> None:
    draft = _draft(path)
    draft.symlink_to(target)
    draft.replace(path)


def _copy(source: Path, path: Path) -> None:
    shutil.copyfile(source, _draft(path)).replace(path)


def _draft(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    return draft


def install_in_image(root: Path, source: Path, coordinator: bool) -> None:
    """Run this installer inside `root`. For another processor, the host needs qemu-user-static."""
    if root == Path("/") or not os.path.lexists(root / PYTHON.lstrip("/")):
        raise InstallError(f"--root {root}: give a root filesystem to be flashed, with python3 and python3-venv in it.")
    for secret in ("etc/sunfed/node.key", "boot/sunfed/node.key", "var/lib/sunfed-fleet/authority"):
        if (root / secret).exists():
            raise InstallError(f"{root / secret} would be on every board flashed from this image. Move it out.")
    resolver = Path("/etc/resolv.conf")
    if (root / "etc/resolv.conf").is_symlink():  # Ubuntu's points into /run
        resolver = Path(os.path.normpath(resolver.parent / (root / "etc/resolv.conf").readlink()))
    places = (root, source, Path(__file__).resolve(), root / resolver.relative_to("/"), source.name)
    run("unshare", "--mount", "sh", "-ec", _ENTER, "sh", *places, *["--coordinator"] * coordinator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    checkout = Path(__file__).resolve().parents[1]
    parser.add_argument(
        "source", nargs="?", type=Path, default=checkout, help="a checkout or wheel (default: this one)"
    )
    parser.add_argument("--root", type=Path, metavar="DIR", help="install into this root filesystem instead")
    parser.add_argument("--coordinator", action="store_true", help="install what a coordinator needs, too")
    parser.add_argument("--no-start", action="store_true", help="leave the services to the next boot")
    options = parser.parse_args()
    source = options.source.resolve()
    os.umask(0o022)
    try:
        if os.geteuid():
            raise InstallError("Run this with sudo.")
        if not ((source / "pyproject.toml").exists() or (source.suffix == ".whl" and source.is_file())):
            raise InstallError(f"{source} is neither a checkout nor a wheel. Give one of them.")
        if options.root:
            install_in_image(options.root.resolve(), source, options.coordinator)
        else:
            Installer(Path("/")).install(source, options.coordinator, not options.no_start)
            print("sunfed is installed. On a new board, go on with: sudo sunfed provision")
    except (InstallError, OSError) as error:
        parser.exit(2, f"install: {error}\n")
    except subprocess.CalledProcessError as error:
        parser.exit(2, f"install: {Path(error.cmd[0]).name} failed, and says why above.\n")


if __name__ == "__main__":
    main()
