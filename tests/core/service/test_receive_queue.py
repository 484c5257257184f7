import random
from collections import Counter

from sunfed.protocol.frames import MAX_FRAME_BYTES
from sunfed.protocol.messages import MAX_MESSAGE_BYTES
from sunfed.service import receive_queue
from sunfed.service.receive_queue import BURST, RATE_PER_S, ReceiveQueue


def drain(box, now_s):
    return list(iter(lambda: box.take(now_s), None))


def test_a_flood_is_held_to_its_rate_and_delays_nobody():
    box, taken = ReceiveQueue(), Counter()
    for tick in range(1000):  # ten seconds, at 5,000 messages a second
        for index in range(50):
            box.put("loud", b"%d %d" % (tick, index))
        box.put("quiet", b"%d" % tick)
        peers = [peer for peer, _ in drain(box, tick / 100)]
        assert "quiet" in peers[:2]
        taken.update(peers)
    assert taken["quiet"] == 1000
    assert abs(taken["loud"] - (BURST + 10 * RATE_PER_S)) <= 2
    assert 9.99 < box.ready_at_s(9.99) <= 10.01


def test_messages_keep_their_order_and_none_is_lost_within_the_limits():
    rng, box, sent, got = random.Random(0), ReceiveQueue(), {peer: [] for peer in "abcde"}, []
    for number in range(3000):
        sent[peer := rng.choice("abcde")].append(b"%d" % number)
        box.put(peer, b"%d" % number)
        got += drain(box, number / 100) if rng.random() < 0.1 else []
    got += drain(box, 100)
    assert {peer: [payload for name, payload in got if name == peer] for peer in sent} == sent


def test_what_waits_is_bounded_for_each_peer_and_for_all(monkeypatch):
    monkeypatch.setattr(receive_queue, "TOTAL_BYTES", 3 << 20)
    box = ReceiveQueue()
    assert not box.put("huge", bytes(MAX_FRAME_BYTES + 1))
    for peer in "abcde":
        for index in range(10):
            box.put(peer, bytes([index]) * MAX_MESSAGE_BYTES)
    assert Counter(peer for peer, _ in drain(box, 0)) == {"a": 4, "b": 4, "c": 4}
