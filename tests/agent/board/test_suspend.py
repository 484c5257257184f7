"""The agent's side and the root helper, joined by a real socket, on a sysfs that is a folder."""

import random
import socketserver
import tempfile
import threading
from pathlib import Path

import pytest

from sunfed_agent.board import suspend
from sunfed_agent.board.suspend import Suspender
from sunfed_agent.suspend_helper import LONGEST_S, SHORTEST_S, WOKE, answer


class Kernel:
    """Sleeps when `mem` is written, until the alarm unless a test says otherwise."""

    def __init__(self, root):
        self.root, self.sysfs = root, root / "sys"
        self.alarm, self.successes = self.sysfs / "class/rtc/rtc0/wakealarm", self.sysfs / "power/suspend_stats/success"
        self.boot_s, self.sleeps_s = 0.0, []
        self.sleeps, self.keeps_alarm, self.woken_after_s = True, True, None
        for path, text in {
            self.alarm: "",
            self.successes: "0",
            self.sysfs / "power/mem_sleep": "s2idle [deep]",
            root / "proc/device-tree/serial-number": "1421\0",
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())

    def write(self, path, text):
        path.write_bytes(b"" if path == self.alarm and (text == "0" or not self.keeps_alarm) else text.encode())
        if path == self.sysfs / "power/state" and self.sleeps:
            self.sleeps_s.append(int(self.alarm.read_text()))
            self.boot_s += self.woken_after_s or self.sleeps_s[-1] + 6
            self.successes.write_bytes(b"%d" % len(self.sleeps_s))


@pytest.fixture
def kernel(monkeypatch, resources):
    kernel = Kernel(Path(resources.enter_context(tempfile.TemporaryDirectory())))  # a socket's path must be short
    monkeypatch.setattr(Path, "write_text", lambda path, text: kernel.write(path, text))
    monkeypatch.setattr(suspend, "_boot_s", lambda: kernel.boot_s)
    monkeypatch.setattr(suspend.os, "sync", lambda: None)
    return kernel


@pytest.fixture
def suspender(kernel, resources):
    class Helper(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(f"{answer(self.rfile.readline(8), kernel.sysfs)}\n".encode())

    (kernel.root / "run").mkdir()
    server = resources.enter_context(socketserver.UnixStreamServer(str(kernel.root / suspend.HELPER_SOCKET), Helper))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    resources.callback(server.shutdown)
    return Suspender(kernel.root / "state", kernel.root)


def test_a_board_sleeps_only_after_it_was_seen_to_wake(kernel, suspender):
    assert not suspender.available and not suspender.sleep(600)
    assert suspender.prove() == "" and suspender.available
    assert suspender.sleep(600.7) and suspender.sleep(float("inf"))
    assert not suspender.sleep(SHORTEST_S - 1) and not suspender.sleep(float("nan"))
    assert kernel.sleeps_s == [suspend.TRIAL_S, 600, LONGEST_S]
    assert kernel.alarm.read_text() == ""


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"sleeps": False}, "without sleeping"),
        ({"keeps_alarm": False}, "did not take the alarm"),
        ({"woken_after_s": 4}, "something else woke"),
        ({"woken_after_s": 300}, "something else woke"),
    ],
)
def test_a_failed_trial_withdraws_the_proof(kernel, suspender, fault, words):
    suspender.prove()
    vars(kernel).update(fault)
    assert words in suspender.prove()
    assert not suspender.available


def test_the_proof_is_for_one_board_and_one_kernel(kernel, suspender, monkeypatch):
    suspender.prove()
    assert Suspender(kernel.root / "state", kernel.root).available
    with monkeypatch.context() as patch:
        patch.setattr(suspend.platform, "release", lambda: "another")
        assert not Suspender(kernel.root / "state", kernel.root).available
    (kernel.root / "proc/device-tree/serial-number").write_bytes(b"1422\0")
    assert not Suspender(kernel.root / "state", kernel.root).available


def test_a_board_that_stays_awake_says_so(kernel, suspender, caplog):
    suspender.prove()
    (kernel.sysfs / "power/mem_sleep").write_bytes(b"[s2idle] deep")
    assert not suspender.sleep(600)
    (kernel.sysfs / "power/mem_sleep").unlink()
    assert not suspender.sleep(600)
    assert "deep sleep is not selected" in caplog.text and "No such file" in caplog.text


def test_the_helper_takes_a_bounded_number_and_nothing_else(kernel):
    draw = random.Random(0)
    odd = [b"", b"\n", b"60", b"-60\n", b"+60\n", b"6_0\n", b"6e1\n", b" 60\n", b"60\n\n", b"19\n", b"21601\n"]
    for request in [*odd, *(b"%d%b\n" % (draw.randrange(99), draw.randbytes(3)) for _ in range(500))]:
        assert "whole number of seconds" in answer(request, kernel.sysfs)
    assert [answer(request, kernel.sysfs) for request in (b"20\n", b"21600\n")] == [WOKE, WOKE]
    assert kernel.sleeps_s == [20, 21600]
