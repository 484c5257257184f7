"""How much a node may spend. These settings are the node's own: nothing that it receives changes them."""

from typing import Annotated, Literal

from pydantic import Field

from sunfed.records import Amount, Record


class BudgetSettings(Record):
    rule: Literal["threshold", "always", "stored", "mains", "never"] = "threshold"
    window: Literal["noon", "any"] = "noon"
    # With window = "any": the wait after a turn, and after one in which the node could do nothing.
    pause_s: Amount = 60
    rest_s: Amount = 1800
    monthly_mb: Annotated[float, Field(ge=20, le=1e9)] = 1000  # all traffic, in any 31 days
