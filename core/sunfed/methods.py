"""A method is three independent choices: budget, selection and recipe. Its name is a preset of them, held as data."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from sunfed.records import Amount, Record, Share
from sunfed.settings import Table, merge

Epochs = Annotated[int, Field(ge=1, le=1000)]
Batch = Annotated[int, Field(ge=2, le=4096)]
Prune = Annotated[float, Field(ge=0, le=0.9)]
Frozen = Annotated[int, Field(ge=0, le=255)]
_CHOICES = Field(min_length=1, max_length=8)


class SelectionSettings(Record):
    """Who is invited. The defaults are ECA-FL's Table 2."""

    rule: Literal["all", "random", "fixed", "resource", "eca-fl"] = "all"
    alpha: Share = 0.6
    threshold: Amount = 0.14
    min_share: Share = 0.05
    max_share: Share = 0.20
    floor_share: Share = 0.0
    latency_quantile: Share = 0.75


class Recipe(Record):
    """How nodes learn. Each list holds the values that the planner may choose; the defaults are the energy paper's."""

    course: Literal["fedavg", "staged"] = "fedavg"
    epochs: Annotated[tuple[Epochs, ...], _CHOICES] = (1, 2, 3, 4)
    batch: Annotated[tuple[Batch, ...], _CHOICES] = (16, 32, 64)
    prune: Annotated[tuple[Prune, ...], _CHOICES] = (0.0, 0.3)
    int8: Annotated[tuple[bool, ...], Field(min_length=1, max_length=2)] = (False, True)
    distill: Annotated[tuple[bool, ...], Field(min_length=1, max_length=2)] = (False, True)
    learning_rate: Annotated[float, Field(gt=0, le=10)] = 0.001
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    temperature: Annotated[float, Field(gt=0, le=100)] = 4.0
    distill_weight: Annotated[float, Field(ge=0, le=100)] = 0.5

    @field_validator("epochs", "batch", "prune", "int8", "distill", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]


_UNCOMPRESSED = {"prune": [0.0], "int8": [False], "distill": [False]}
# The paper does not give its baselines' fixed configuration; the strongest one is what "does not adapt" implies.
_FIXED = _UNCOMPRESSED | {"epochs": [4], "batch": [64]}
_ECA_FIXED = _UNCOMPRESSED | {"epochs": [5], "batch": [32]}
_ECA_ADAPTIVE = _ECA_FIXED | {"epochs": [1, 2, 3, 4, 5]}


def _eca(rule: str, recipe: Table) -> Table:
    return {"selection": {"rule": rule, "floor_share": 0.10}, "recipe": recipe}


PRESETS: dict[str, Table] = {
    "sunfed": {},
    "ideal": {"budget": {"rule": "mains"}, "recipe": _FIXED},
    "all-nodes": {"budget": {"rule": "always"}, "recipe": _FIXED},
    "threshold-only": {"recipe": _FIXED},
    "pruning-only": {"recipe": _FIXED | {"prune": [0.3]}},
    "adaptive-intensity": {"recipe": _UNCOMPRESSED},
    "adaptive-compressed": {"recipe": {"distill": [False]}},
    "energy-adaptive": {},
    "fedavg-full": _eca("all", _ECA_FIXED),
    "random": _eca("random", _ECA_FIXED),
    "fixed": _eca("fixed", _ECA_FIXED),
    "resource": _eca("resource", _ECA_ADAPTIVE),
    "eca-fl": _eca("eca-fl", _ECA_ADAPTIVE),
    "never-train": {"budget": {"rule": "never"}},
}


class WithMethod(Record):
    """Settings that name a method. Its preset fills the sections that a subclass has, under the user's own keys."""

    method: str = "sunfed"

    @field_validator("method")
    @classmethod
    def _known(cls, method: str) -> str:
        if method not in PRESETS:
            raise ValueError(f"it must be one of {', '.join(PRESETS)}")
        return method

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, table: Table) -> Table:
        preset = PRESETS.get(str(table.get("method", "sunfed")), {})
        return merge({section: keys for section, keys in preset.items() if section in cls.model_fields}, table)
