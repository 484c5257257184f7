"""Chunked transfer: whole, split, repeated, truncated, cut and slow."""

import math
import random
from collections import Counter

import pytest

from simulation.harness.disks import Disk
from simulation.harness.world import CHUNK_BYTES, LATENCY_S, World
from sunfed.protocol.events import Damaged, Fetched, Send
from sunfed.protocol.messages import Chunk
from sunfed.protocol.transfer import FIRST_TIMEOUT_S, PEER_WINDOW, TOTAL_WINDOW, Transfers
from sunfed.records import Blob, digest_of
from sunfed.units import HOUR_S


class Puller:
    """A receiver, and a peer that has `files`."""

    def __init__(self, *sizes):
        contents = [random.Random(size).randbytes(size) for size in sizes]
        self.files = {digest_of(data): data for data in contents}
        self.blobs = [Blob(digest=digest, size_bytes=len(data)) for digest, data in self.files.items()]
        self.disk, self.now_s, self.wants, self.ends = Disk(), 0.0, [], []
        self.restart()

    def restart(self):
        self.transfers = Transfers(self.disk.inbox)
        self.ask()

    def ask(self):
        self.take(self.transfers.fetch("peer", self.blobs[len(self.ends) :], self.now_s))

    def take(self, outcomes):
        self.wants += [outcome.message for outcome in outcomes if isinstance(outcome, Send)]
        self.ends += [outcome for outcome in outcomes if not isinstance(outcome, Send)]

    def answer(self, want, kept=CHUNK_BYTES):
        data = self.files[want.digest][want.offset : want.offset + kept]
        self.take(self.transfers.receive("peer", Chunk(digest=want.digest, offset=want.offset, data=data), self.now_s))

    def answer_all(self):
        count = 0
        while self.wants:
            self.answer(self.wants.pop(0))
            count += 1
        return count

    def time_out(self):
        self.now_s = self.transfers.wake_at_s()
        self.take(self.transfers.tick(self.now_s))

    def is_whole(self):
        return self.ends == [Fetched("peer", blob) for blob in self.blobs] and self.disk.blobs.files == self.files


@pytest.mark.parametrize("size", [1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 9 * CHUNK_BYTES])
def test_a_blob_of_any_size_arrives_whole_with_each_chunk_once(size):
    puller = Puller(size)
    assert puller.answer_all() == math.ceil(size / CHUNK_BYTES)
    assert puller.is_whole()
    assert puller.transfers.wake_at_s() == math.inf


@pytest.mark.parametrize("seed", range(60))
def test_blobs_arrive_whole_through_losses_repeats_reordering_and_restarts(seed):
    rng = random.Random(seed)
    puller = Puller(*rng.sample(range(1, 12 * CHUNK_BYTES), rng.randint(1, 3)))
    for _ in range(5000):
        if len(puller.ends) == len(puller.blobs):
            break
        if rng.random() < 0.03:
            puller.restart()
        elif not puller.wants:
            puller.time_out()
            puller.ask()
        else:
            want = puller.wants.pop(rng.randrange(len(puller.wants)))
            puller.wants += [want] * (rng.random() < 0.2)
            if rng.random() < 0.8:
                puller.answer(want)
    assert puller.is_whole()


def test_only_the_lost_chunk_is_asked_for_again():
    puller = Puller(4 * CHUNK_BYTES)
    lost = puller.wants.pop(1)
    puller.answer_all()
    puller.time_out()
    assert puller.wants == [lost]


def test_a_truncated_chunk_is_never_stored():
    puller = Puller(3 * CHUNK_BYTES)
    puller.answer(puller.wants.pop(0), kept=10)
    puller.answer_all()
    assert puller.is_whole()


def test_a_torn_part_is_fetched_again():
    puller = Puller(6 * CHUNK_BYTES)
    puller.disk.inbox.append("peer", puller.blobs[0].digest, bytes(77))
    puller.wants.clear()
    puller.restart()
    puller.answer_all()
    assert puller.is_whole()


def test_a_damaged_copy_is_pulled_twice_and_then_reported():
    puller = Puller(3 * CHUNK_BYTES)
    digest = puller.blobs[0].digest
    puller.files[digest] = bytes(3 * CHUNK_BYTES)
    assert puller.answer_all() == 6
    assert (puller.ends, puller.disk.blobs.files) == ([Damaged("peer", digest)], {})


def test_a_full_disk_pauses_the_pull():
    puller = Puller(20 * CHUNK_BYTES)
    puller.disk.full = True
    assert puller.answer_all() == PEER_WINDOW
    puller.disk.full = False
    puller.time_out()
    puller.answer_all()
    assert puller.is_whole()


def test_a_silent_peer_is_given_up_and_asking_again_revives_it():
    puller = Puller(CHUNK_BYTES)
    while puller.transfers.wake_at_s() < math.inf:
        puller.time_out()
    assert (len(puller.wants), puller.now_s) == (6, 1260)
    puller.ask()
    puller.answer_all()
    assert puller.is_whole()


def test_silent_peers_cannot_hold_the_window_against_a_live_one():
    puller = Puller(2 * CHUNK_BYTES)
    transfers = puller.transfers = Transfers(puller.disk.inbox)
    for silent in range(TOTAL_WINDOW // PEER_WINDOW):
        transfers.fetch(str(silent), puller.blobs, 0)
    assert not transfers.fetch("peer", puller.blobs, 0)
    assert "peer" in {send.peer for send in transfers.tick(FIRST_TIMEOUT_S)}


@pytest.mark.parametrize("chunk_s", [2, 60])
def test_a_slow_link_cut_at_sixty_percent_repeats_only_what_was_in_flight(chunk_s):
    world, free_s, waits_s = World(nodes=1, inputs=1000, trial={"round": {"deadline_s": 6 * HOUR_S}}), [0.0], []
    node = world.nodes["n0"]

    def one_after_another(sent):
        if sent.receiver != "n0":
            return [LATENCY_S]
        free_s[0] = max(free_s[0], sent.at_s) + (chunk_s if isinstance(sent.message, Chunk) else LATENCY_S)
        waits_s.append(free_s[0] - sent.at_s)
        return [waits_s[-1]]

    world.delays = one_after_another
    world.until(lambda: node.machine.state.duty)
    (blob,) = node.machine.state.duty.missing
    world.until(lambda: sum(map(len, node.disk.inbox.parts.values())) >= 0.6 * blob.size_bytes)
    node.set_online(False)
    world.run(HOUR_S)
    stored_bytes, back_s = sum(map(len, node.disk.inbox.parts.values())), world.now_s
    node.set_online(True)
    world.until(lambda: node.job)
    assert world.now_s - back_s < (0.4 * blob.size_bytes / CHUNK_BYTES + 2 * PEER_WINDOW) * chunk_s
    again = Counter(chunk.offset for chunk in world.messages(Chunk, since_s=back_s))
    assert min(again) == stored_bytes
    assert sum(again.values()) - len(again) <= 2 * PEER_WINDOW
    # No other message waits behind more than a window of chunks, or a few while the link's pace is being learnt.
    assert max(waits_s) <= (1 if chunk_s < FIRST_TIMEOUT_S else 3) * PEER_WINDOW * chunk_s + 1
