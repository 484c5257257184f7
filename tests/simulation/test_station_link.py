"""Counts and pictures over a link that loses, repeats and delays, between ends that restart and lose their disks."""

import math
import random
import shutil
from contextlib import closing

import pytest

from sunfed.protocol.events import Connected, Received, Reconfigured, Save, Send, Tick
from sunfed.protocol.history import Events
from sunfed.protocol.messages import COORDINATOR, Counts, Picture
from sunfed.storage.frame_log import FrameLog
from sunfed.units import DAY_S, HOUR_S
from sunfed_agent.node.station import FramesChanged, StationSender
from sunfed_coordinator.rounds.stations import CountsCursor, StationReceiver

LIMIT = 3


class Idle:
    def handle(self, *_):
        return []

    def wake_at_s(self):
        return math.inf


class Link:
    def __init__(self, log, sends_counts=True, frames_per_day=LIMIT):
        self.log, self.limits, self.now_s = log, (sends_counts, frames_per_day), 0.0
        self.saved, self.rows, self.filed, self.flying, self.sent = {}, {}, {}, [], []
        self.start_coordinator()
        self.start_node()

    def start_node(self):
        self.sender = StationSender(Idle(), self.saved, self.log, *self.limits, lambda: 10**6)
        self.tell(self.sender, Connected())

    def start_coordinator(self):
        def file(_node, picture):
            self.filed.setdefault(picture.key, self.now_s)
            return ""

        def log_over(owner, at_s, row):
            self.rows[type(row), owner, at_s] = row

        cursors = [(*place[1:], row) for place, row in self.rows.items() if place[0] is CountsCursor]
        self.receiver = StationReceiver(Idle(), lambda _: False, cursors, log_over, lambda *it: self.rows.get(it), file)

    def tell(self, machine, event):
        for action in machine.handle(event, self.now_s):
            if isinstance(action, Save):
                self.saved[action.key] = action.record.model_dump()
            elif isinstance(action, Send):
                self.flying.append(action)
                self.sent.append(action.message)

    def deliver(self, sent):
        self.tell(self.receiver if sent.peer == COORDINATOR else self.sender, Received("n", sent.message))

    def settle(self, span_s=2 * HOUR_S):
        end_s = self.now_s + span_s
        while self.flying or self.sender.wake_at_s() < end_s:
            if self.flying:
                self.deliver(self.flying.pop(0))
            else:
                self.now_s = max(self.now_s, self.sender.wake_at_s())
                self.tell(self.sender, Tick())
        self.now_s = end_s

    def see(self, rng, picture=False):
        with self.log.transaction():
            events = self.log.last_number("events")
            old = events and rng.random() < 0.3
            event = rng.randint(1, events) if old else self.log.begin_event(rng.randrange(6) * HOUR_S)
            self.log.label_event(event, rng.choice("abc"))
            if picture:
                self.log.queue(Picture(key=rng.getrandbits(64), taken_s=0, reason="rare", data=b"x"))
        self.tell(self.sender, Reconfigured(FramesChanged()))

    @property
    def agrees(self):
        kept = {at_s: row.by_class for (kind, _, at_s), row in self.rows.items() if kind is Events}
        return kept == dict(self.log.counts_after(0).hours)


@pytest.mark.parametrize("seed", range(25))
def test_the_desk_ends_with_the_nodes_counts_and_every_picture_within_the_limit(seed):
    rng, link = random.Random(seed), Link(FrameLog(":memory:"))
    for _ in range(300):
        link.now_s += rng.expovariate(1 / 300)
        match rng.choices(
            ["see", "deliver", "repeat", "lose", "tick", "node", "hub", "wipe"], [4, 9, 2, 2, 5, 1, 1, 0.1]
        )[0]:
            case "see":
                link.see(rng, picture=rng.random() < 0.2)
            case "deliver" | "repeat" | "lose" as fate if link.flying:
                at = rng.randrange(len(link.flying))
                sent = link.flying[at] if fate == "repeat" else link.flying.pop(at)
                if fate != "lose":
                    link.deliver(sent)
            case "tick":
                link.tell(link.sender, Tick())
            case "node":
                link.start_node()
            case "hub" | "wipe" as fate:
                link.rows = link.rows if fate == "hub" else {}
                link.start_coordinator()
                link.tell(link.sender, Connected())
    link.settle(20 * DAY_S)
    assert link.agrees and len(link.filed) == link.log.last_number("pictures")
    times_s = sorted(link.filed.values())
    assert all(later - earlier >= DAY_S for earlier, later in zip(times_s, times_s[LIMIT:], strict=False))


def test_a_node_that_is_restored_from_a_backup_skips_none_of_its_new_counts(tmp_path):
    rng, link = random.Random(0), Link(FrameLog(tmp_path / "now"))
    link.see(rng)
    link.settle()
    link.log.close()
    saved = dict(link.saved)
    shutil.copy(tmp_path / "now", tmp_path / "backup")
    for path, state, events in (tmp_path / "now", link.saved, 30), (tmp_path / "backup", saved, 40):
        with closing(FrameLog(path)) as link.log:
            link.saved = state
            link.start_node()
            for _ in range(events):
                link.see(rng)
            link.settle()
            assert all(
                link.rows[Events, "n", at_s].by_class == counts for at_s, counts in link.log.counts_after(0).hours
            )


@pytest.mark.parametrize(("limits", "kinds"), [((False, 0), set()), ((True, 0), {Counts}), ((False, 1), {Picture})])
def test_a_nodes_own_settings_decide_what_leaves_even_if_it_is_queued(limits, kinds):
    link = Link(FrameLog(":memory:"), *limits)
    link.see(random.Random(0), picture=True)
    link.settle()
    assert {type(message) for message in link.sent} & {Counts, Picture} == kinds
