"""Where a node's readings come from."""

from typing import Annotated, Literal

from pydantic import Field

from sunfed.records import Amount, Record, Share


class PowerSettings(Record):
    """Where readings come from. It has no default, since a wrong guess would drain a real battery."""

    source: Literal["mains", "trace"]
    # A trace is a rehearsal: its sun charges an emulated battery, from `start_hour` of the start day on.
    battery_wh: Annotated[float, Field(gt=0)] = 240
    base_load_w: Amount = 5
    start_charge: Share = 0.5
    start_hour: Annotated[float, Field(ge=0, lt=24)] = 12
