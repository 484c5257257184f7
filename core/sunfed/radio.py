"""What a link costs in time and energy: ECA-FL's communication model (its sections 3.4 and 3.5.2)."""

from typing import Annotated, NamedTuple

from pydantic import Field

from sunfed.records import Amount, Record

SIGNAL_BITS = 512  # a device's state, sent once a round


class RadioSettings(Record):
    """The watts are assumed, for an LTE modem, above its idle load."""

    rate_bps: Annotated[float, Field(ge=1000)] = 10e6
    transmit_w: Amount = 2.0
    receive_w: Amount = 1.0


class Radio(NamedTuple):
    rate_bps: float
    transmit_w: float
    receive_w: float
    payload_bits: float | None = None  # counts every model and update as this size, as the paper does

    def bits(self, size_bytes: float) -> float:
        return 8 * size_bytes if self.payload_bits is None or not size_bytes else self.payload_bits

    def latency_s(self, down_bytes: float, up_bytes: float) -> float:
        return (self.bits(down_bytes) + self.bits(up_bytes) + SIGNAL_BITS) / self.rate_bps

    def energy_j(self, down_bytes: float, up_bytes: float) -> float:
        # The paper's printed fraction has a misplaced brace; this is the form whose units are joules.
        sent_bits = self.bits(up_bytes) + SIGNAL_BITS
        return (self.receive_w * self.bits(down_bytes) + self.transmit_w * sent_bits) / self.rate_bps
