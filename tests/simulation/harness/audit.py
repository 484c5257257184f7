"""The coordinator's invariants, judged from what reaches its disk and what leaves it."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from simulation.harness.disks import require
from sunfed.protocol.history import Round
from sunfed.protocol.messages import Invitation, Receipt
from sunfed.tensors import head
from sunfed.tensors.codec import CLASSES, unpack_names
from sunfed.units import HOUR_S
from sunfed_coordinator.rounds.work.table import WORK
from sunfed_coordinator.state.fleet import FleetState, Pending
from sunfed_coordinator.state.progress import Aggregate, Aggregated


class Absorbed(NamedTuple):
    """Written with the machine's own answer to a job, so that a power cut undoes both or neither."""

    job: Aggregate
    result: Aggregated
    at_s: float


class Audit:
    def __init__(self, world):
        self.world = world
        self.fates = {}  # (node, round) -> "pending", "counted" or "void"
        self.receipts = set()
        self.steps = defaultdict(list)  # by node: the samples that it had at each gradient step that it was in
        self._learnt_s = -math.inf
        self._pending, self._invited = {}, {}
        self._state, self._closed = FleetState(), 0

    def advanced(self, job, result):
        if isinstance(result, Aggregated):
            self.world.hub.disk.log(None, None, Absorbed(job, result, self.world.hub.now_s))

    def committed(self, writes):
        parts, stepped = Counter(), False
        for key, record in writes:
            if isinstance(record, Absorbed):
                job = record.job
                require(job.step == "begin" or job.progress == self._state.progress, "a step began from an old model")
                parts.update((part.node, part.blob) for part in job.parts if part.blob)
                stepped = True
                self._note_taken(*record)
            elif isinstance(record, FleetState):
                self._state = record
            elif isinstance(record, Round):
                require(record.number == self._closed + 1, f"round {record.number} closed after round {self._closed}")
                self._closed += 1
            elif isinstance(record, Pending):
                which = record.node, record.update.round
                require(which not in self.fates, f"the update {which} was stored twice")
                self.fates[which], self._pending[key] = "pending", record
            elif key in self._pending:
                self._dropped(self._pending.pop(key), parts)
        # A node that is revoked while a job runs has its update dropped before that job ends.
        twice = [node for node, _ in +parts if node not in self.world.ever_revoked]
        require(not twice, f"an update of {twice} was counted and is still pending, or was counted twice")
        if stepped:
            self.head_is_right()

    def sent(self, node, message):
        if isinstance(message, Receipt) and not message.refusal:
            require((node, message.round) in self.fates, f"{node} has a receipt for an update that is not on disk")
            self.receipts.add((node, message.round))
        elif isinstance(message, Invitation) and message.work:
            require(message.round <= self._state.round, "an invitation left before its round was on disk")
            first = self._invited.setdefault((node, message.round), message)
            require((first.turn, first.routes) == (message.turn, message.routes), "a round's number was used twice")

    def rounds_end(self, hub):
        machine = hub.machine
        if (round_ := machine.state.open) and not hub.job and not machine.failure:
            require(hub.host.wake_at_s() <= round_.deadline_s, f"nothing will close round {machine.state.round}")

    def stall_is_true(self, hub):
        if hub.machine.stall:
            require(hub.now_s - self._learnt_s >= HOUR_S - 1, f"it learns, and claims that {hub.machine.stall}")
            require(hub.machine.orders.mode == "running", "a trial that was paused on purpose claims a stall")

    def statistics_counts(self, holding):
        """The samples of each class that a node's statistics bring to the head."""
        if not holding.counted:
            return Counter()
        require(holding.statistics, "statistics that are gone still count")
        return self._counts(holding.statistics, "counts")

    def head_is_right(self):
        """The head rests on the statistics of each node that is counted, once, on the desk's, and on nothing else."""
        if not (self._state.progress and self._state.progress.solved):
            return
        holdings = [record for key, record in self.world.hub.disk.state.items() if key.startswith("holding/")]
        desk, expected = self.world.hub.disk.state.get("desk"), Counter()
        is_current = desk and desk.labels.generation == self._state.progress.generation
        for counts in *map(self.statistics_counts, holdings), desk.labels.by_class if is_current else {}:
            for name, count in counts.items():
                expected[self._state.classes.name(name)] += count
        del expected[None]
        found = self.head_counts()
        require(found == expected, f"the head counts {found}, and the nodes' statistics {expected}")

    def head_counts(self):
        """The samples of each class that the head on disk was solved from."""
        version = self._state.progress.head
        return self._counts(version.exact, head.COUNTS) if version else Counter()

    def _note_taken(self, job, result, at_s):
        for part in job.parts:
            if job.step in ("head", "train") and part.node not in result.refused and not part.left_out:
                self.steps[part.node].append(sum(self.world.nodes[part.node].worker.data.values()))
                self._learnt_s = at_s

    def _counts(self, digest, name):
        arrays = self.world.hub.worker.read(digest)
        require(name in arrays, "a head that counts as solved has no class counts")
        return Counter(dict(zip(unpack_names(arrays[CLASSES]), arrays[name].tolist(), strict=True)))

    def _dropped(self, pending, parts):
        which, part = (pending.node, pending.update.round), (pending.node, pending.update.blob.digest)
        if parts[part] > 0:
            parts[part] -= 1
            self.fates[which] = "counted"
        else:
            replaced = pending.subject != WORK[pending.work].subject(self._state.progress)
            require(replaced or pending.node in self.world.ever_revoked, f"the update {which} was lost")
            self.fates[which] = "void"
