import math
import socket
import uuid

from sunfed.service import systemd
from sunfed.service.systemd import Notifier


def test_it_reports_and_limits_the_watchdogs_pings(monkeypatch):
    name = uuid.uuid4().hex
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
    monkeypatch.setenv("WATCHDOG_USEC", "120000000")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{name}")
        manager.settimeout(30)
        notifier = Notifier()
        notifier.ready()
        notifier.status("Round 3\nSTOPPING=1")
        for now_s in (0, 1, 29, 30, 59):
            monkeypatch.setattr(systemd.time, "monotonic", lambda now_s=now_s: now_s)
            notifier.alive()
        notifier.stopping()
        heard = [manager.recv(1000).decode() for _ in range(5)]
    assert notifier.interval_s == 30
    assert heard == ["READY=1", "STATUS=Round 3 STOPPING=1", "WATCHDOG=1", "WATCHDOG=1", "STOPPING=1"]


def test_without_systemd_it_sets_no_limit_and_a_lost_socket_is_only_logged(monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    Notifier().ready()
    assert Notifier().interval_s == math.inf and not caplog.text
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    Notifier().ready()
    assert "Could not tell systemd" in caplog.text
