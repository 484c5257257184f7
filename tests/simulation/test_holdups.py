"""Faults that last: data that is away, work that keeps failing, and a node that never comes back."""

import numpy as np
import pytest

from simulation.harness.stand_ins import BODY
from simulation.harness.world import World, contributors, is_working, steps, work_of
from sunfed.protocol import codes
from sunfed.protocol.backoff import Backoff
from sunfed.protocol.events import Reconfigured
from sunfed.protocol.jobs import Apply, Failed
from sunfed.protocol.messages import Offer, Standby
from sunfed.tensors import head
from sunfed.units import HOUR_S
from sunfed_coordinator.aggregation import transitions
from sunfed_coordinator.aggregation.publishing import publish
from sunfed_coordinator.courses import pretrained

DIVERGED = Failed(reason="training reached NaN", cause="input")
PAUSED = "paused after repeated failures"
WAIT_S = 6 * HOUR_S


def trainings(node):
    return sum(work_of(job) == "train" for job in node.jobs)


def test_a_node_whose_data_is_away_keeps_its_statistics_in_the_head_and_resumes_within_the_hour():
    world = World("generations", nodes=2, trial={"course": {"min_gain": 1}})
    world.until(lambda: world.resting)
    node, version = world.nodes["n1"], world.hub.progress.head
    node.failures += [Failed(reason="it has gone", cause="input", code=codes.NO_DATA)] * 3
    world.until(lambda: not node.failures)
    assert world.messages(Offer, "n1")[-1].samples == 0
    world.until(lambda: world.messages(Offer, "n1")[-1].samples == 200, within_s=HOUR_S)
    world.run(HOUR_S)
    assert world.hub.progress.head == version and world.resting


def test_pauses_double_up_to_a_limit_and_only_their_own_work_ends_them():
    setbacks, pauses_h = Backoff(), []
    for _ in range(11):
        setbacks = setbacks.after_failure("train", "NaN", 0)
        pauses_h.append(setbacks.by_work["train"].until_s / HOUR_S)
    assert pauses_h == [0, 0, 1, 2, 4, 8, 16, 32, 64, 96, 96]
    assert setbacks.after_success("check").reason(1) == f"{PAUSED} (train, 11 in a row; next try in 4 days): NaN"
    assert not any([setbacks.reason(1, "check"), setbacks.lifted().reason(1), setbacks.after_success("train").by_work])


@pytest.mark.parametrize("fault", ["it diverges", "it is refused"])
def test_training_that_always_fails_backs_off_until_the_settings_change(fault):
    world = World(nodes=1, trial={"recipe": {"int8": [False]}})
    node = world.nodes["n0"]
    if fault == "it diverges":
        run = node.worker.run
        node.worker.run = lambda job, share: DIVERGED if work_of(job) == "train" else run(job, share)
    else:
        node.worker.spoil = lambda update: update | {BODY: update[BODY] * np.nan}
    world.run(7 * HOUR_S)
    node.reboot()
    world.run(7 * HOUR_S)
    assert trainings(node) == 6
    assert world.messages(Offer if fault == "it diverges" else Standby)[-1].reason.startswith(PAUSED)
    vars(node.worker).pop("run", None)
    node.worker.spoil = lambda update: update
    world.hub.hear(Reconfigured(world.trial))
    world.until(lambda: world.hub.progress.steps == 2, within_s=2 * HOUR_S)


def test_a_worker_that_always_dies_while_it_patches_a_model_backs_off_too():
    world = World(nodes=1)
    node = world.nodes["n0"]
    run, died = node.worker.run, Failed(reason="it was killed", cause="other")
    node.worker.run = lambda job, share: died if isinstance(job, Apply) else run(job, share)
    world.until(lambda: any(offer.reason.startswith(PAUSED) for offer in world.messages(Offer)), within_s=HOUR_S)
    assert node.machine.resources.backoff.by_work["train"].cause == died.reason


def test_a_success_begins_the_count_again():
    world = World(nodes=1)
    node = world.nodes["n0"]
    for _ in range(2):
        world.until(lambda: is_working(node))
        node.failures.append(DIVERGED)
        world.until(lambda: node.machine.resources.backoff.by_work)
        world.until(lambda: not node.machine.resources.backoff.by_work)
    assert len(contributors(world)) == 1 and trainings(node) == 4


@pytest.fixture
def bereft(monkeypatch):
    """Returns a fleet in which c2's only holder has died for good, and n0 has since gained the class `new`."""
    monkeypatch.setattr(pretrained, "LONGEST_WAIT_S", WAIT_S)

    def make(when, min_gain):
        world = World("generations", nodes=2, trial={"course": {"min_gain": min_gain}})
        world.until(lambda: when(world))
        world.nodes["n1"].kill()
        world.nodes["n0"].worker.data["new"] = 100
        return world

    return make


@pytest.mark.parametrize("stage", ["rest", "train"])
def test_new_classes_are_learnt_while_a_dead_nodes_class_is_kept(bereft, stage):
    """Only a new backbone waits for the node, since it cannot be judged without it, and that wait is bounded."""
    world = bereft(lambda world: world.resting if stage == "rest" else steps(world, "train"), min_gain=stage == "rest")
    adopted = world.hub.progress.adopted
    world.run(HOUR_S)
    world.hub.reboot()
    world.until(lambda: "new" in world.hub.progress.adopted.weights.classes, within_s=WAIT_S + 2 * HOUR_S)
    world.until(lambda: world.resting)
    assert ("given up" in "".join(row.note for row in world.rounds)) == (stage == "train")
    now = world.hub.progress.adopted
    assert "c2" in now.weights.classes and now.backbone == adopted.backbone
    assert now.score.interval[1] - now.score.interval[0] > 1 / 4  # one class of the four is not measured
    world.nodes["n1"].boot()
    world.until(lambda: world.hub.progress.adopted.score.samples == 100)


def test_a_candidate_that_has_forgotten_the_dead_nodes_class_is_not_adopted(bereft, monkeypatch):
    def forgetful(blobs, weights, *rest):
        if head.BIAS in weights:
            weights = weights | {head.BIAS: weights[head.BIAS] - np.float32(1e3) * (np.arange(3) == 2)}
        return publish(blobs, weights, *rest)

    world = bereft(lambda world: world.resting, min_gain=1)
    world.nodes["n0"].worker.data = {"c0": 150, "c1": 150}
    adopted = world.hub.progress.adopted
    monkeypatch.setattr(transitions, "publish", forgetful)
    checks = len(steps(world, "check"))
    world.until(lambda: len(steps(world, "check")) > checks)
    world.until(lambda: world.resting)
    assert [other.node for other in steps(world, "check")[checks].others] == ["n1"]
    assert world.hub.progress.adopted.weights == adopted.weights
