"""What a link costs in time and energy: ECA-FL's communication model (its sections 3.4 and 3.5.2)."""

from typing import NamedTuple

from pydantic import Field

from sunfed.records import Amount, Record

SIGNAL_BITS = 512  # a device's state, sent once a round


class RadioSettings(Record):
    """The watts are assumed, for an LTE modem, above its idle load."""

    rate_bps: float = Field(10e6, ge=1000, description="The link's rate, for planning")
    transmit_w: Amount = Field(2.0, description="Extra draw while sending; the default is assumed")
    receive_w: Amount = Field(1.0, description="Extra draw while receiving; the default is assumed")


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
