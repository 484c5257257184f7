"""Settings that say what is learnt, from which data and on which processor."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from sunfed.records import Count, Record
from sunfed.settings import Location


class TaskSettings(Record):
    name: Literal["digits", "cifar10", "urban", "folder"] = "digits"
    data: Location | None = None
    model: str | None = None
    image_px: Annotated[int, Field(ge=16, le=1024)] | None = None
    per_class: Annotated[int, Field(ge=1)] | None = None
    # How one dataset is dealt to several nodes: by whole classes or, with `dirichlet`, by drawn shares of each class.
    classes_per_node: Annotated[int, Field(ge=1)] = 2
    dirichlet: Annotated[float, Field(gt=0, le=1e6)] | None = None
    min_samples: Annotated[int, Field(ge=2)] = 20

    @field_validator("data")
    @classmethod
    def _exists(cls, data: str | None) -> str | None:
        if data is not None and not Path(data).is_dir():
            raise ValueError(f"there is no folder {data}. Give one that holds train/<class>/ or test/<class>/")
        return data


class Shard(Record):
    """One node's part of a dataset that several nodes can all read."""

    index: Count
    of: Annotated[int, Field(ge=1, le=100_000)]

    @model_validator(mode="after")
    def _inside(self) -> "Shard":
        if self.index >= self.of:
            raise ValueError(f"shard.index = {self.index}: it must be below shard.of = {self.of}")
        return self


class ComputeSettings(Record):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None


class Workbench(Record):
    """All that a trainer is told once. It comes from local settings alone, never from the network."""

    task: TaskSettings
    compute: ComputeSettings = ComputeSettings()
    seed: int = 0
    folder: str  # for the trainer's own files
