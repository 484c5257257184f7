"""Seeded data like the field's: long tails, tiny nodes, sites that differ, and perhaps a faulty node."""

import numpy as np

from simulation.harness.stand_ins import SENSOR_FAULTS, WIDTH

COMMON = ("c0", "c1", "c2", "c3")


def deal(world):
    rng, nodes = world.rng, list(world.nodes.values())
    for node in nodes:
        size = rng.choice([1, 1, 2, 5])
        node.worker.data = {name: size * 150 // rank for rank, name in enumerate(rng.sample(COMMON, len(COMMON)), 1)}
        node.worker.data |= {f"tail{rng.randrange(8)}": rng.choice([1, 3, 15, 16, 30]) for _ in range(rng.randrange(4))}
        node.worker.look = np.array([rng.gauss(0, 1.5) for _ in range(WIDTH)])
    tiny, faulty = rng.sample(nodes, 2)
    if rng.random() < 0.6:
        tiny.worker.data = {name: rng.choice([2, 7, 20]) for name in ("c0", "tiny")}
    if rng.random() < 0.6:
        faulty.worker.fault = rng.choice(SENSOR_FAULTS)
        faulty.worker.data = dict.fromkeys(COMMON, 100)
