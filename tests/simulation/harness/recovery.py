"""What must hold once the faults have stopped: a fleet that can learn does, and one that cannot says so."""

from collections import Counter

from simulation.harness.disks import require
from simulation.harness.world import work_of
from sunfed.config import thresholds
from sunfed.protocol.history import Contribution
from sunfed.protocol.jobs import Failed
from sunfed.units import DAY_S, HOUR_S

STALL_S = 3 * DAY_S + 2 * HOUR_S  # by when any stall is reported


def live(world):
    gone = {*world.orders.revoked, *world.orders.retired}
    return [node for node in world.nodes.values() if node.name not in gone and not node.dead]


def sound(world):
    """The live nodes that have something true to teach."""

    def has_enough(worker):
        return worker.releasable if worker.generations else sum(worker.data.values()) >= thresholds.MIN_CLASS_SAMPLES

    return [node for node in live(world) if has_enough(node.worker) and not node.worker.fault]


def recovers(world):
    world.until(lambda: all(node.boots for node in live(world)))
    hub, heard = world.hub, len(world.hub.disk.history)
    if not sound(world):
        world.run(STALL_S)
        has_worked = any(isinstance(row, Contribution) for row in hub.disk.history[heard:])
        return require(hub.machine.stall or has_worked or hub.progress.stage == "rest", "a stall is not reported")
    if world.course == "papers":
        before = {node.name: len(world.audit.steps[node.name]) for node in sound(world)}

        def has_learnt():
            return all(len(world.audit.steps[name]) > count for name, count in before.items())

        world.until(has_learnt, within_s=4 * DAY_S)
    else:
        try:
            world.until(lambda: world.resting and not unfinished(world), within_s=6 * DAY_S)
        except AssertionError as error:
            error.args = (f"{error}; {hub.machine.stall or unfinished(world)}",)
            raise
    world.until(lambda: not (hub.job or hub.machine.state.open))
    roster = hub.machine.roster
    require(not hub.machine.stall, f"a fleet that has learnt claims that {hub.machine.stall}")
    require(not roster.pending, "an update with a receipt is still waiting")
    require(roster.holdings.keys() == roster.members.keys(), "a revoked node's statistics are still kept")
    require(roster.members.keys().isdisjoint(world.orders.revoked), "a revoked node is still a member")
    for digest in hub.machine.blobs_in_use() - {it.blob.digest for it in hub.machine._participants.announced.values()}:
        hub.disk.blobs.read(digest)
    for node in live(world):
        for digest in node.machine.deployed.parts if node.machine.deployed else ():
            node.disk.blobs.read(digest)


def unfinished(world):
    """Say why the staged course must not rest for good, if it must not."""
    progress, roster, teachers = world.hub.progress, world.hub.machine.roster, sound(world)
    if not progress.adopted or not all(node.machine and node.name in roster.members for node in live(world)):
        return "a node has not joined"
    for node in live(world):
        if not node.machine.deployed or node.machine.deployed.model != progress.adopted.weights.model:
            return f"{node.name} does not serve the adopted model"
        if node.worker.fault and len(teachers) >= 2 and not roster.is_left_out(node.name):
            return f"the fault of {node.name} is not found"
    for node in teachers:
        samples, settings = sum(node.worker.data.values()), world.trial.course
        if roster.fault(node.name):
            return f"{node.name} is sound, and is blamed: {roster.fault(node.name)}"
        if sum(1.1 * then > samples for then in world.audit.steps[node.name]) < settings.patience * settings.head_steps:
            return f"{node.name} can work, and its data is unused"
        if world.course == "scratch" and not node.worker.data.keys() <= set(progress.trained.classes):
            return f"a class of {node.name} is not in the model"
    return _head_fault(world) if world.course == "generations" else ""


def _head_fault(world):
    """What a node that is dark or retired has taught stays in the head."""
    holdings, teachers = world.hub.machine.roster.holdings, {node.name: node for node in sound(world)}
    expected = sum((Counter(node.worker.releasable) for node in teachers.values()), Counter())
    expected += sum(
        (world.audit.statistics_counts(it) for name, it in holdings.items() if name not in teachers), Counter()
    )
    if (found := world.audit.head_counts()) != expected:
        return f"the head counts {found}, and the fleet has {expected}"
    return ""


def stalls_and_resumes(world, hindrance):
    """Give the fleet work that none of its nodes can do, and then let them."""
    nodes, hub, (hinder, words) = live(world), world.hub, HINDRANCES[hindrance]
    menders = [hinder(node) for node in nodes]
    world.run(HOUR_S)
    world.order(rollbacks=(*world.orders.rollbacks, hub.machine.state.round))
    world.until(lambda: words in hub.machine.stall, within_s=STALL_S)

    def tries():
        return Counter((node.name, work_of(job)) for node in nodes for job in node.jobs if work_of(job))

    before = tries()
    world.run(DAY_S)
    # Work that fails is tried three times, and then after pauses that double from an hour.
    spent, allowed = tries() - before, 7 if hindrance == "failing work" else 0
    require(max(spent.values(), default=0) <= allowed, f"a stalled fleet has spent on {dict(spent)}")
    steps = sum(map(len, world.audit.steps.values()))
    for mend in menders:
        mend()
    world.until(lambda: sum(map(len, world.audit.steps.values())) > steps, within_s=5 * DAY_S)
    require(not hub.machine.stall, "the stall outlasts its cause")


def _darken(node):
    def revive():
        node.dead = False
        node.boot()

    node.die()  # or a boot that the storm had scheduled would bring it back
    return revive


def _drain(node):
    node.solar_w = 5.0
    node.charge(node.budget.floor)
    return lambda: setattr(node, "solar_w", 20.0)


def _break(node):
    run, failure = node.worker.run, Failed(reason="training reached NaN", cause="input")
    node.worker.run = lambda job, share: failure if work_of(job) else run(job, share)
    return lambda: vars(node.worker).pop("run")


HINDRANCES = {
    "dark": (_darken, "asleep or out of reach"),
    "no energy": (_drain, "too little energy"),
    "failing work": (_break, "work keeps failing"),
}
