"""A node that has missed steps of fine-tuning gets the exact model, for less than its whole download."""

import numpy as np
import pytest

from sunfed.config.task import TaskSettings, WorkerConfig
from sunfed.learning.jobs.runner import JobRunner
from sunfed.protocol.jobs import Apply
from sunfed.storage.blobs import Blobs
from sunfed.tensors import codec
from sunfed_coordinator.aggregation.publishing import publish, publish_pretrained, read, with_shortcut

LAYERS = [f"backbone.{index}.weight" for index in range(4)]


def fine_tune(blobs, steps, trained_layers):
    random = np.random.default_rng(0)
    first = {name: 0.02 * random.standard_normal((128, 512), np.float32) for name in LAYERS}
    versions = [publish_pretrained(blobs, first, int8=True)]
    drift = {name: random.standard_normal((128, 512), np.float32) for name in LAYERS[:trained_layers]}
    for _ in range(steps):
        model = read(blobs, versions[-1].exact)
        for name, values in drift.items():
            model[name] = model[name] + 3e-4 * (values + random.standard_normal(values.shape, np.float32))
        versions.append(with_shortcut(blobs, publish(blobs, model, versions[-1], "sign"), versions[0]))
    return versions


def follow(blobs, route, held):
    """Return the fingerprint of what a node's worker makes of the route."""
    runner = JobRunner(WorkerConfig(task=TaskSettings(), folder=str(blobs.folder.parent)), blobs)
    job = Apply(base=held.whole.digest, patches=tuple(blob.digest for blob in route.blobs), model=route.model)
    return codec.fingerprint(read(blobs, runner.run(job).weights.digest))


def size_bytes(route):
    return sum(blob.size_bytes for blob in route.blobs)


@pytest.fixture
def blobs(tmp_path):
    return Blobs(tmp_path / "blobs")


def test_the_first_backbone_takes_a_byte_a_weight_at_most(blobs):
    (first,) = fine_tune(blobs, 0, 0)
    assert first.whole.size_bytes < 4 * 128 * 512
    assert codec.fingerprint(read(blobs, first.whole.digest)) == first.model


@pytest.mark.parametrize("trained_layers", [1, 4])
def test_a_node_that_missed_a_whole_block_takes_the_shortcut(blobs, trained_layers):
    first, *_, last = fine_tune(blobs, 20, trained_layers)
    route = last.route({first.model})
    assert (route.base, route.blobs) == (first.model, (last.shortcut.blob,))
    assert follow(blobs, route, first) == last.model
    assert size_bytes(route) < last.whole.size_bytes * (0.5 if trained_layers == 1 else 1)
    assert last.shortcut.blob.digest in last.blobs()


def test_a_node_that_missed_two_steps_takes_those_though_it_could_take_the_shortcut(blobs):
    first, *_, held, _, last = fine_tune(blobs, 20, 1)
    route = last.route({first.model, held.model})
    assert (route.base, len(route.blobs)) == (held.model, 2)
    assert follow(blobs, route, held) == last.model
    assert size_bytes(route) < 2.2 * 128 * 512 / 8
    assert last.route({"0" * 64}).blobs == (last.whole,)
