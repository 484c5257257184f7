import sys
import threading

import psutil
import pytest

from sunfed.config.task import TaskSettings, WorkerConfig
from sunfed.ipc import worker
from sunfed.protocol.jobs import Cost, DataSummary, Failed, ScanData
from support.fake_devices import until

CHILD = """
import os, signal, sys, time, types
class JobRunner:
    def __init__(self, *_): pass
    def run(self, job, shard, stop):
        from sunfed.protocol.jobs import DataSummary
        if job.features:
            {}
        return DataSummary(samples=os.getpid())
sys.modules["sunfed.learning.jobs.runner"] = types.SimpleNamespace(JobRunner=JobRunner)
from sunfed.entrypoints.worker import main
main()
"""
FAULTY, SOUND = ScanData(features=1), ScanData()


@pytest.fixture
def hire(tmp_path, monkeypatch):
    """The real child, with a trainer that runs this line for the faulty job."""
    hired = worker.Worker(WorkerConfig(task=TaskSettings(), folder=str(tmp_path)), None, tmp_path / "blobs")

    def run(line):
        monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-c", CHILD.format(line)))
        return hired

    yield run
    hired.close()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "memory ran out"),
        ("raise RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED')", "RuntimeError: NVML_SUCCESS"),
        ("os.kill(os.getpid(), signal.SIGTERM)", "crashed: Terminated"),
    ],
)
def test_a_fault_is_named_and_the_next_job_gets_a_new_child(hire, line, cause):
    hired = hire(line)
    first = hired.run(SOUND).samples
    assert cause in hired.run(FAULTY).reason
    assert not psutil.pid_exists(first)
    hired.expect(None)
    assert isinstance(hired.run(SOUND), DataSummary)


def test_a_frozen_child_is_killed_after_a_time_that_follows_from_the_plan(hire, monkeypatch):
    hired = hire("os.kill(os.getpid(), signal.SIGSTOP)")
    child = hired.run(SOUND).samples
    monkeypatch.setattr(worker, "SILENT_S", 0)
    hired.expect(Cost(energy_j=1, time_s=0.3))
    assert hired.run(FAULTY) == Failed(reason="the worker hung for 1 s, and was killed")
    assert not psutil.pid_exists(child)


def test_a_stop_that_comes_before_the_job_is_heard_and_does_not_reach_the_next(hire):
    hired = hire("while not stop(0): time.sleep(0.01)\n        elif stop(0): return DataSummary()")
    hired.expect(None)
    hired.stop()
    assert hired.run(FAULTY).samples
    hired.expect(None)
    assert hired.run(SOUND).samples


def test_a_child_that_ignores_a_stop_is_killed(hire, monkeypatch):
    monkeypatch.setattr(worker, "STOPPING_S", 0.2)
    hired = hire("while True: stop(0), time.sleep(0.01)")
    child = hired.run(SOUND).samples
    threading.Timer(0.1, hired.stop).start()
    assert "did not stop" in hired.run(FAULTY).reason
    assert not psutil.pid_exists(child)


def test_an_idle_child_leaves(hire, monkeypatch):
    monkeypatch.setattr(worker, "AFTER_SCAN_S", 0.05)
    child = hire("pass").run(SOUND).samples
    until(lambda: not psutil.pid_exists(child))
