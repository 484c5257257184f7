"""What happens in the middle of a block of fine-tuning: nodes go dark, join or are revoked, and classes appear."""

import pytest

from simulation.harness.world import World, steps
from sunfed.tensors.codec import CLASSES, unpack_names
from sunfed.units import DAY_S, HOUR_S
from sunfed_coordinator.aggregation import check_step
from sunfed_coordinator.courses import pretrained, tuning

WAIT_S = 3 * HOUR_S


@pytest.fixture
def world(monkeypatch):
    """A fleet whose first block has just begun."""
    monkeypatch.setattr(pretrained, "LONGEST_WAIT_S", WAIT_S)
    world = World("generations", nodes=2)
    world.until(lambda: steps(world, "tune"))
    return world


def score_with(node, accuracy):
    """`accuracy` takes the fingerprint of a model's backbone. A class that the head lacks is never hit."""
    worker, check = node.worker, node.worker.check

    def scored(job):
        def spoil(report):
            for column, prefix, slot in (1, "", "candidate"), (2, "adopted-", "adopted"):
                known = unpack_names(worker.read(job.models[slot].blob)[CLASSES])
                share = accuracy(job.models[f"{prefix}backbone"].model)
                for row, name in zip(report["counts"], worker.held_out, strict=True):
                    row[column] = share * row[0] if name in known else 0
            return report

        worker.spoil = spoil
        try:
            return check(job)
        finally:
            worker.spoil = lambda update: update

    worker.check = scored


@pytest.mark.parametrize("step", ["tune", "train"])
def test_a_block_that_was_given_up_is_tried_again_once_the_node_is_back(world, monkeypatch, step):
    def one_block_gains(_job, progress, *_):
        return check_step.Difference(0.5 if progress.generation_is_new and progress.adopted.backbone == first else 0, 0)

    first = world.hub.progress.backbone
    monkeypatch.setattr(check_step, "_difference", one_block_gains)
    world.until(lambda: steps(world, step))
    world.nodes["n1"].kill()
    world.until(lambda: world.resting)
    world.run(4 * WAIT_S)
    assert len(steps(world, "give up")) == len(steps(world, "tune")) == 1 and world.resting
    world.nodes["n1"].boot()
    world.until(lambda: world.hub.progress.adopted.backbone.model != first.model, within_s=DAY_S)


def test_fine_tuning_waits_for_a_node_that_has_never_been_heard():
    world = World("generations", nodes=3)
    world.nodes["n2"].kill()
    world.until(lambda: world.resting)
    world.run(DAY_S)
    assert not steps(world, "tune")
    world.nodes["n2"].boot()
    world.until(lambda: steps(world, "tune"), within_s=HOUR_S)


def test_a_later_block_does_not_begin_while_a_node_is_dark(world):
    world.until(lambda: (trial := world.hub.progress.tuning) and trial.judged and world.hub.progress.lead is not None)
    world.nodes["n1"].kill()
    begun = len(steps(world, "tune"))
    world.run(4 * WAIT_S)
    assert begun == len(steps(world, "tune")) == 1 and not steps(world, "give up") and world.hub.progress.tuning


def test_a_block_that_never_succeeds_is_tried_only_a_few_times(world, monkeypatch):
    monkeypatch.setattr(pretrained.PretrainedCourse, "_awaited_statistics", lambda it: awaited(it.progress))
    world.until(lambda: world.resting and not world.hub.progress.tuning, within_s=DAY_S)
    world.run(2 * WAIT_S)
    assert len(steps(world, "tune")) == len(steps(world, "give up")) == tuning.MAX_TRIES


def awaited(progress):
    return ["n1"] if progress.generation_is_new else []


@pytest.mark.parametrize("news", ["class", "site", "revocation"])
def test_a_worse_backbone_is_not_adopted_for_what_changed_during_its_block(world, news):
    first = world.hub.progress.generation
    for node in world.nodes.values():
        score_with(node, lambda backbone: 0.8 if backbone == first else 0.7)
    if news == "class":
        world.nodes["n0"].worker.data["new"] = 100
        world.nodes["n0"].reboot()
    elif news == "site":  # which only a head that has seen its statistics does well on
        node = world.add()
        node.worker.data = dict.fromkeys(["c0", "c1", "c2"], 100)
        score_with(node, lambda backbone: 0.1 if backbone == first else 0.7)
        node.boot()
    else:
        world.until(lambda: world.hub.progress.generation != first)
        world.order(revoked=("n1",))
    world.until(lambda: len(steps(world, "tune")) > 1 or world.resting)
    assert any("not adopted" in row.note for row in world.rounds)
    assert world.hub.progress.adopted.backbone.model == first and len(steps(world, "tune")) == 2
