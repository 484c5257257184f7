"""One node's link: how long each message takes, what its radio spends, and the bytes carried."""

import math
import random
from functools import lru_cache

from sunfed.messages import Invitation, Message, Offer, Terms, Update
from sunfed.radio import SIGNAL_BITS, Radio
from sunfed.records import seed_for

OVERHEAD_BYTES = 80  # for each message: MQTT's header and topic, and one TCP/IP header


class Wire:
    def __init__(self, radio: Radio, jitter: float, seed: int) -> None:
        self._radio, self._jitter, self._seed = radio, jitter, seed
        self.radio = lru_cache(maxsize=1)(self._radio_in_turn)
        self.bytes = {"up": 0.0, "down": 0.0}
        self._free_s = {"up": 0.0, "down": 0.0}
        self._billed: dict[type, int] = {}
        self._patch_share = 1.0

    def carry(self, way: str, message: Message, size_bytes: int, turn: int, now_s: float) -> tuple[float, float]:
        """Queue a message behind those before it. Return when it arrives, and the node's energy for it."""
        radio = self.radio(turn)
        bits = paid_bits = 8.0 * (size_bytes + OVERHEAD_BYTES)
        if radio.payload_bits is not None:
            bits, paid_bits = self._nominal_bits(message, radio.payload_bits)
        self.bytes[way] += bits / 8
        self._free_s[way] = max(now_s, self._free_s[way]) + bits / radio.rate_bps
        return self._free_s[way], (radio.transmit_w if way == "up" else radio.receive_w) * paid_bits / radio.rate_bps

    def _radio_in_turn(self, turn: int) -> Radio:
        if not self._jitter:
            return self._radio
        factor = math.exp(random.Random(seed_for(self._seed, turn)).gauss(0, self._jitter))
        return self._radio._replace(rate_bps=self._radio.rate_bps * factor)

    def _nominal_bits(self, message: Message, payload_bits: float) -> tuple[float, float]:
        """ECA-FL's accounts: every device signals once a round, and only those that take part pay for it."""
        match message:
            case Offer(turn=number):
                bits: tuple[float, float] = SIGNAL_BITS, 0
            case Invitation(round=number, work=work, routes=routes):
                # The paper sends the model to each participant, and no model travels as more than its whole.
                moved = [min(1, len(route.blobs) * self._patch_share) if route.base else 1 for route in routes.values()]
                bits = (payload_bits * (sum(moved) or work == "train"),) * 2
            case Update(round=number, config=config, blob=blob):
                sent_bits = payload_bits / (4 if config.int8 else 1) if config else 8 * blob.size_bytes
                bits = sent_bits, sent_bits + SIGNAL_BITS
            case Terms(recipe=recipe):
                self._patch_share = 1 / 4 if True in recipe.int8 else 1
                return 0, 0
            case _:
                return 0, 0
        repeated = self._billed.get(type(message)) == number
        self._billed[type(message)] = number
        return (0, 0) if repeated else bits
