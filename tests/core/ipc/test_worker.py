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
def make_worker(tmp_path, monkeypatch):
    """The real child, with a job runner that runs this line for the faulty job."""
    made = worker.Worker(WorkerConfig(task=TaskSettings(), folder=str(tmp_path)), None, tmp_path / "blobs")

    def run(line):
        monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-c", CHILD.format(line)))
        return made

    yield run
    made.close()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "memory ran out"),
        ("raise RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED')", "RuntimeError: NVML_SUCCESS"),
        ("os.kill(os.getpid(), signal.SIGTERM)", "crashed: Terminated"),
    ],
)
def test_a_fault_is_named_and_the_next_job_gets_a_new_child(make_worker, line, cause):
    made = make_worker(line)
    first = made.run(SOUND).samples
    assert cause in made.run(FAULTY).reason
    assert not psutil.pid_exists(first)
    made.expect(None)
    assert isinstance(made.run(SOUND), DataSummary)


def test_a_frozen_child_is_killed_after_a_time_that_follows_from_the_plan(make_worker, monkeypatch):
    made = make_worker("os.kill(os.getpid(), signal.SIGSTOP)")
    child = made.run(SOUND).samples
    monkeypatch.setattr(worker, "SILENT_S", 0)
    made.expect(Cost(energy_j=1, time_s=0.3))
    assert made.run(FAULTY) == Failed(reason="the worker hung for 1 s, and was killed")
    assert not psutil.pid_exists(child)


def test_a_stop_that_comes_before_the_job_is_heard_and_does_not_reach_the_next(make_worker):
    made = make_worker("while not stop(0): time.sleep(0.01)\n        elif stop(0): return DataSummary()")
    made.expect(None)
    made.stop()
    assert made.run(FAULTY).samples
    made.expect(None)
    assert made.run(SOUND).samples


def test_a_child_that_ignores_a_stop_is_killed(make_worker, monkeypatch):
    monkeypatch.setattr(worker, "STOPPING_S", 0.2)
    made = make_worker("while True: stop(0), time.sleep(0.01)")
    child = made.run(SOUND).samples
    threading.Timer(0.1, made.stop).start()
    assert "did not stop" in made.run(FAULTY).reason
    assert not psutil.pid_exists(child)


def test_an_idle_child_leaves(make_worker, monkeypatch):
    monkeypatch.setattr(worker, "AFTER_SCAN_S", 0.05)
    child = make_worker("pass").run(SOUND).samples
    until(lambda: not psutil.pid_exists(child))
