"""One seeded schedule of faults and orders. After it the faults stop, and the fleet must get on with its course."""

import math
from collections import Counter
from functools import partial

from simulation.harness import field_data, recovery
from simulation.harness.stations import EPOCH_S, ERRAND_S
from simulation.harness.world import COURSES, LATENCY_S, World, miniature
from sunfed.protocol.events import Reconfigured
from sunfed.protocol.history import Contribution
from sunfed.protocol.jobs import Failed
from sunfed.units import DAY_S, HOUR_S
from sunfed_agent.control.data_cap import LAST_BYTES, UPKEEP_BYTES

STORMY_S = 4 * HOUR_S
FAULTS = 40


class Chaos:
    def __init__(self, seed):
        course = COURSES[seed % len(COURSES)]
        is_ugly = seed // 12 % 2
        trial = {"round": {"deadline_s": (HOUR_S, 400)[seed // 6 % 2] * (4 if is_ugly else 1)}}  # its nodes are larger
        self.world = world = World(course, 2 + seed // 3 % 2 + 2 * is_ugly, seed, trial, {"pause_s": 900}, boot=False)
        self.rng = rng = world.rng
        self.tally = Counter()
        self.loss, self.repeat, self.lag = (rng.choice([0, 0.02, 0.1, 0.25]) for _ in range(3))
        world.delays, world.on_job = self.delays, self.ambush
        self.ambushes, self.victim = [], None
        world.hub.worker.has_test_data = rng.random() < 0.5
        for node in world.nodes.values():
            node.slowness = rng.choice([0.5, 1, 3])
        if rng.random() < 0.3:
            self.spend_allowance(world.nodes["n0"])
        for station in world.stations:
            late_s = (
                rng.choice([0, 0, 1, 5, 5 if course == "papers" else 25]) * HOUR_S
                if is_ugly and station is not world.hub
                else 0
            )
            world.after(late_s + rng.uniform(0, 100), station.boot)
        faults = {self.cut: 12, self.outage: 3, self.broker: 1, self.clock_step: 2, self.full_disk: 2, self.drain: 2}
        faults |= {self.blind: 1, self.crash: 2, self.strain: 1, self.grow: 1, self.sweep: 3, self.reflash: 0.2}
        faults |= {self.pause: 1, self.roll_back: 1, self.revoke: 0.7, self.retune: 0.4}
        if is_ugly:
            field_data.deal(world)
            faults |= {self.die: 1, self.retire: 1}
        for fault in rng.choices(list(faults), list(faults.values()), k=rng.randint(FAULTS // 4, FAULTS)):
            then = self.ambushes.append if rng.random() < 0.5 else self.strike
            world.after(rng.uniform(100, STORMY_S), partial(then, fault))

    def ambush(self, station, time_s):
        """A fleet is mostly idle, so half of the faults wait for a job, and hit the station that runs it."""
        if self.ambushes and self.rng.random() < (0.6 if time_s > ERRAND_S else 0.2):
            self.world.after(self.rng.uniform(0, min(time_s, 300)), partial(self.strike, self.ambushes.pop(), station))

    def strike(self, fault, victim=None):
        if self.world.now_s <= STORMY_S:
            self.tally[f"fault: {fault.__name__}"] += 1
            self.victim = victim
            fault()

    def delays(self, _sent):
        rng, delays = self.rng, []
        for _ in range((rng.random() >= self.loss) + (rng.random() < self.repeat)):
            delays.append(rng.choice([2, 2, 60, 60, HOUR_S]) * rng.random() if rng.random() < self.lag else LATENCY_S)
        return delays

    def station(self):
        return self.victim or (self.world.hub if self.rng.random() < 0.4 else self.node())

    def node(self):
        nodes = list(self.world.nodes.values())
        return self.victim if self.victim in nodes else self.rng.choice(nodes)

    def span_s(self):
        return self.rng.choice([10, 300, 2 * HOUR_S]) * self.rng.random()

    def for_a_while(self, change, during, after):
        change(during)
        self.world.after(self.span_s(), partial(change, after))

    # Faults

    def cut(self):
        station = self.station()
        station.disk.fuse, station.down_s = self.rng.randint(1, self.rng.choice([8, 60])), self.span_s()

    def outage(self):
        self.for_a_while(self.station().set_online, False, True)

    def broker(self):
        for station in self.world.stations:
            self.for_a_while(station.set_online, False, True)

    def clock_step(self):
        """A running service takes no notice, so the step is followed by a reboot."""
        station = self.station()
        station.wall_s = self.rng.choice([-self.world.now_s, EPOCH_S, station.wall_s + DAY_S, station.wall_s - DAY_S])
        station.kill(self.span_s())

    def full_disk(self):
        self.for_a_while(partial(setattr, self.station().disk, "full"), True, False)

    def drain(self):
        self.for_a_while(self.node().charge, self.rng.choice([0.05, 0.25, 0.5]), 1.0)

    def blind(self):
        node = self.node()
        self.for_a_while(lambda works: (node.read(0), setattr(node, "gauge_works", works)), False, True)

    def crash(self):
        self.station().failures.append(Failed(reason="crashed", cause=self.rng.choice(["other", "blob", "input"])))

    def strain(self):
        node = self.node()
        node.slowness, node.hunger = self.rng.choice([1, 3, 30]), self.rng.choice([1, 5])

    def grow(self):
        data = self.node().worker.data
        name = self.rng.choice([*data, "rare"])
        data[name] = data.get(name, 0) + 80

    def sweep(self):
        self.station().sweep()

    def reflash(self):
        if (node := self.node()).budget is self.world.budget:  # a new card forgets the month's bytes
            node.kill(self.span_s())
            node.format()

    def die(self):
        self.node().die()

    def spend_allowance(self, node):
        """Leave enough for a few rounds, or for a few offers."""
        node.budget = node.budget.changed(monthly_mb=50)
        node.leave_bytes(self.rng.choice([UPKEEP_BYTES, LAST_BYTES]) + self.rng.randint(0, 80_000))

    # Orders

    def pause(self):
        self.for_a_while(lambda mode: self.world.order(mode=mode), self.rng.choice(["paused", "stopped"]), "running")

    def roll_back(self):
        self.world.order(rollbacks=(*self.world.orders.rollbacks, self.rng.randint(0, len(self.world.rounds))))

    def revoke(self):
        world = self.world
        world.order(revoked=(self.node().name,))
        if self.rng.random() < 0.3:
            world.after(self.span_s(), partial(world.order, revoked=()))

    def retire(self):
        world = self.world
        world.order(retired=(*world.orders.retired, self.node().name))
        if self.rng.random() < 0.3:
            world.after(self.span_s(), partial(world.order, retired=()))

    def retune(self):
        world = self.world
        recipe = world.trial.recipe.changed(int8=self.rng.choice([(False,), (True,)]), learning_rate=self.rng.random())
        world.trial = world.trial.changed(recipe=recipe)
        world.hub.hear(Reconfigured(world.trial))

    # Afterwards

    def calm(self):
        world = self.world
        self.loss = self.repeat = self.lag = 0
        for station in world.stations:
            station.disk.fuse, station.slowness, station.hunger = math.inf, 1.0, 1.0
            station.failures.clear()
        world.run(2 * HOUR_S)  # what was delayed arrives, and what was switched off is back
        for node in world.nodes.values():
            if node.budget is not world.budget:
                node.budget = world.budget
                node.reboot()


def play(seed):
    """Raise `Violation` if an invariant fails. Return counts of what happened."""
    with miniature():
        chaos = Chaos(seed)
        world = chaos.world
        world.run(STORMY_S)
        chaos.calm()
        recovery.recovers(world)
        if seed % 5 == 0 and recovery.sound(world):
            recovery.stalls_and_resumes(world, hindrance := chaos.rng.choice([*recovery.HINDRANCES]))
            chaos.tally[f"stall: {hindrance}"] += 1
    counts = chaos.tally + Counter(f"updates {fate}" for fate in world.audit.fates.values())
    counts.update(f"rounds: {row.work}" for row in world.rounds)
    counts.update("late updates" for row in world.hub.rows(Contribution) if row.late)
    return counts + Counter({"messages": len(world.sent), "reboots": sum(s.boots - 1 for s in world.stations)})
