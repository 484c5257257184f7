"""The settings that decide how rounds run. A coordinator's file and a scenario both hold them."""

from typing import Annotated, Literal

from pydantic import Field

from sunfed.methods import Recipe, SelectionSettings, WithMethod
from sunfed.records import Record
from sunfed.units import DAY_S, HOUR_S


class RoundSettings(Record):
    # Offers stand for three hours, so a longer gathering would outlast them.
    gather_s: Annotated[float, Field(gt=0, le=2 * HOUR_S)] = HOUR_S
    deadline_s: Annotated[float, Field(gt=0, le=30 * DAY_S)] = 6 * HOUR_S
    first_nodes: Annotated[int, Field(ge=1)] = 5  # the first round waits for this many, for `gather_s` at most


class Trial(WithMethod):
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    rounds: Annotated[int, Field(ge=1)] | None = None
    round: RoundSettings = RoundSettings()
    selection: SelectionSettings = SelectionSettings()
    recipe: Recipe = Recipe()


class Orders(Record):
    version: Literal[1] = 1
    mode: Literal["running", "paused", "stopped"] = "running"
    revoked: tuple[str, ...] = ()
    rollbacks: tuple[int, ...] = ()  # every round that was ever asked for; each is carried out once
