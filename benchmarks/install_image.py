"""Runs the installer for real in a minimal Debian folder: install, first boot, enrolment, upgrade and a bad upgrade.

    sudo .venv/bin/python benchmarks/install_image.py FOLDER

It needs debootstrap and the network. FOLDER/debian is kept for the next run. JetPack's torch, torchvision and TensorRT
are stood in for by their metadata. systemd does not run: a stand-in systemctl starts the unit's command as the unit's
user, and waits for the real service's READY=1.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
JETPACK = {"torch": "2.8.0", "torchvision": "0.23.0", "tensorrt": "10.3.0", "numpy": "1.26.4"}

SYSTEMCTL = """#!/usr/bin/python3
import os, socket, subprocess, sys
if sys.argv[1] == "--quiet":
    os.execv("/usr/bin/systemctl", sys.argv)
if sys.argv[1] == "show":
    print("Result=success")
if sys.argv[1] == "restart":
    unit = dict(line.strip().split("=", 1) for line in open(f"/etc/systemd/system/{sys.argv[2]}") if "=" in line)
    manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    manager.bind(f"\\0{os.getpid()}")
    manager.settimeout(20)
    environment = dict([unit["Environment"].split("=")], NOTIFY_SOCKET=f"@{os.getpid()}")
    child = subprocess.Popen(unit["ExecStart"].split(), env=environment, user=unit["User"], group=unit["User"])
    try:
        while b"READY=1" not in manager.recv(1000):
            pass
    except TimeoutError:
        sys.exit(1)
    finally:
        child.terminate()
        child.wait()
"""


def step(title: str, *command: object, status: int = 0) -> str:
    start_s, before = time.monotonic(), os.times()
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    cpu_s = sum(os.times()[2:4]) - sum(before[2:4])
    print(f"{title:44} {time.monotonic() - start_s:6.1f} s {cpu_s:6.1f} CPU s", flush=True)
    expect(done.returncode == status, f"status {done.returncode}:\n{done.stdout}")
    return done.stdout


def expect(holds: object, complaint: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {complaint}")


def inside(root: Path, *command: object) -> tuple[object, ...]:
    enter = ("unshare", "--pid", "--fork", f"--mount-proc={root}/proc", "chroot", root)
    return (*enter, "env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", *command)


def blank_board(folder: Path) -> Path:
    debian, root = folder / "debian", folder / "board"
    if not debian.exists():
        packages = "--include=python3,python3-venv,systemd,ca-certificates"
        step("debootstrap", "debootstrap", "--variant=minbase", packages, "bookworm", debian)
    shutil.rmtree(root, ignore_errors=True)
    step("copy it", "cp", "-a", debian, root)
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "etc/ssl/certs")  # for a host behind a package mirror
    (root / "etc/nv_tegra_release").touch()
    site = root / "usr/lib/python3/dist-packages"
    for name, version in JETPACK.items():
        if name == "numpy":
            pip = (sys.executable, "-m", "pip", "install", "--python-version=3.11", "--only-binary=:all:")
            step("the system's NumPy", *pip, "--target", site, f"numpy=={version}")
        else:
            metadata = site / f"{name}-{version}.dist-info/METADATA"
            metadata.parent.mkdir(parents=True)
            metadata.write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return root


def main(folder: Path) -> None:
    root = blank_board(folder)
    current, settings = root / "opt/sunfed/current", root / "etc/sunfed"
    step("install into the image", sys.executable, CHECKOUT / "systemd/install.py", "--root", root)
    brought = {path.name.partition("-")[0] for path in current.glob("lib/*/site-packages/*.dist-info")}
    expect({"sunfed", "timm", "torch_pruning"} <= brought and not brought & JETPACK.keys(), f"it brought {brought}")
    expect(sorted(path.name for path in settings.iterdir()) == ["data", "state"], "the image holds an identity")
    expect((root / "etc/systemd/system/multi-user.target.wants/sunfed-agent.service").is_symlink(), "not enabled")
    size_mb = sum(path.lstat().st_size for path in current.resolve().rglob("*")) / 1e6
    units = [f"/etc/systemd/system/{unit.name}" for unit in (CHECKOUT / "systemd").glob("sunfed-*")]
    step("systemd-analyze verify", *inside(root, "systemd-analyze", "verify", "--man=no", *units))
    helper = "echo 5 | python3 -I -S /opt/sunfed/current/suspend_helper.py"  # too short, so it never touches /sys
    expect("whole number" in step("the suspend helper refuses", *inside(root, "sh", "-c", helper)), "it did not")

    step("first boot", *inside(root, "sunfed", "provision"))
    key, fleet = (settings / "node.key").read_bytes(), "/var/lib/sunfed-fleet"
    step("init", *inside(root, "sunfed", "init", fleet, "--port=1"))  # no broker: both must be ready without one
    enroll = ("enroll", "pole", "--fleet", fleet, "--power=mains", "--request=/etc/sunfed/node.csr")
    step("enroll", *inside(root, "sunfed", *enroll))
    expect(all(path.stat().st_uid for path in root.glob("var/lib/sunfed-fleet/**/*")), "root owns a file of the fleet")
    step("adopt the folder", *inside(root, "sunfed", "provision", f"{fleet}/nodes/pole"))
    report = step("doctor", *inside(root, "sunfed", "doctor"), status=1)  # there is neither broker nor GPU
    expect("issued to pole" in report, report)

    systemctl, source = root / "usr/local/bin/systemctl", root / "tmp/source"
    systemctl.write_text(SYSTEMCTL)
    systemctl.chmod(0o755)
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs"))
    (root / "var/lib/sunfed/state/marker").write_text("kept")
    upgrade = inside(root, "python3", "/tmp/source/systemd/install.py")
    step("upgrade, adding the coordinator", *upgrade)
    expect(current.resolve().name == "2", "the new release does not run")
    (source / "agent/sunfed_agent/service.py").write_text("raise SystemExit(1)")
    said = step("upgrade to an agent that never starts", *upgrade, status=2)
    expect("Went back" in said and "either" not in said and current.resolve().name == "2", said)
    expect((settings / "node.key").read_bytes() == key, "the key changed")
    expect((root / "var/lib/sunfed/state/marker").read_text() == "kept", "the state is gone")
    print(f"\n{report}\nAll held. A release takes {size_mb:.0f} MB.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
