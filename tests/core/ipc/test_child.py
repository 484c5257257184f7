import sys
import time
from contextlib import closing

import msgpack
import pytest

from sunfed.ipc.child import Child, Exited, OnDemand

PATIENCE_S = 60


def command(code):
    start = "import os, msgpack\nfrom sunfed.ipc.child import Parent\nparent = Parent()\n"
    return sys.executable, "-c", start + code


def test_messages_arrive_whole_among_prints_and_then_the_exit_is_reported():
    echo = "print('chatter', flush=True); parent.send(msgpack.packb(next(parent.messages))); os._exit(7)"
    with closing(Child(command(echo))) as child:
        with pytest.raises(TimeoutError):
            child.receive(0.01)
        child.send(msgpack.packb(large := bytes(range(256)) * 10_000))
        assert child.receive(PATIENCE_S) == large
        for _ in range(2):
            with pytest.raises(Exited, match="status 7"):
                child.receive(PATIENCE_S)


def test_a_child_waits_for_a_slow_parent_and_can_be_ended_meanwhile():
    child = Child(command("while True: parent.send(msgpack.packb(bytes(100_000)))"))
    child.receive(PATIENCE_S)
    time.sleep(0.2)  # in which an unchecked child would send hundreds
    child.close()
    backlog = []
    with pytest.raises(Exited):
        while True:
            backlog.append(child.receive(PATIENCE_S))
    assert len(backlog) <= 4


def test_a_child_is_kept_between_uses_unless_one_fails():
    tell_pid = command("for _ in parent.messages: parent.send(msgpack.packb(os.getpid()))")
    with closing(OnDemand(msgpack.packb("greeting"))) as process:
        with process.use(tell_pid, PATIENCE_S) as first:
            pid = first.receive(PATIENCE_S)
        with pytest.raises(KeyError), process.use(tell_pid, PATIENCE_S) as second:
            assert second is first
            raise KeyError
        assert not first.running
        with process.use(tell_pid, PATIENCE_S) as third:
            assert third.receive(PATIENCE_S) != pid
