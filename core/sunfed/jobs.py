"""The slow work that a state machine asks for, and what comes back. Tensors stay in blobs, named by digest."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from sunfed.errors import InputError, PeerError
from sunfed.methods import Batch, Epochs, Frozen, Prune, Recipe
from sunfed.records import Amount, Blob, Classes, Count, Digest, Record, Share, Text


class Config(Record):
    """One way to train for a round: a row of the planner's table."""

    epochs: Epochs
    batch: Batch
    prune: Prune = 0.0
    int8: bool = False
    distill: bool = False
    frozen: Frozen = 0  # how many of the model's stages, from the input on, do not train

    def __str__(self) -> str:
        options = [f"pruned {self.prune:.0%}"] * (self.prune > 0) + ["INT8"] * self.int8 + ["distilled"] * self.distill
        options += [f"{self.frozen} stages frozen"] * (self.frozen > 0)
        return ", ".join([f"{self.epochs} epoch{'s' * (self.epochs > 1)}", f"batch {self.batch}", *options])


class Cost(Record):
    energy_j: Amount
    time_s: Amount

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(energy_j=self.energy_j + other.energy_j, time_s=self.time_s + other.time_s)


class Size(Record):
    """What a model weighs at one pruning ratio and frozen depth."""

    prune: Prune
    frozen: Frozen = 0
    macs: Count  # multiply-adds of one sample's forward pass
    frozen_macs: Count = 0  # the part of those that needs no backward pass
    values: Count  # that an update holds


class Card(Record):
    """Enough for a node to build a model and to plan its cost. It names no code and no path."""

    task: Text
    architecture: Text
    arguments: Text = "{}"  # JSON, for the architecture's constructor
    image_px: Annotated[int, Field(ge=1, le=1024)] | None = None
    mean: Annotated[tuple[float, ...], Field(max_length=4)] = ()
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(max_length=4)] = ()
    pretrained: bool = False
    taps: bool = False  # features are pooled from several layers, where the papers' recipe takes the last one
    features: Annotated[int, Field(ge=1, le=4096)]
    # The whole model first, then each pruning ratio and frozen depth that it supports.
    sizes: Annotated[tuple[Size, ...], Field(min_length=1, max_length=128)]


class Route(Record):
    """How to come by a model: fetch it whole (no `base`), or fetch patches and apply them to a model already held."""

    model: Digest
    base: Digest | None
    blobs: Annotated[tuple[Blob, ...], Field(max_length=64)]


class Deployed(Record):
    """The adopted model as a node holds it. The tensors of its blobs, merged, are the model."""

    card: Card
    model: Digest
    parts: tuple[Digest, ...]


class Survey(Record):
    """Count this node's training data."""

    kind: Literal["survey"] = "survey"


class Surveyed(Record):
    kind: Literal["surveyed"] = "surveyed"
    samples: Count
    classes: Classes


class Create(Record):
    """Build the first model, with a row for each class that the task itself knows of (perhaps none)."""

    kind: Literal["create"] = "create"
    recipe: Recipe


class Created(Record):
    kind: Literal["created"] = "created"
    card: Card
    weights: Blob
    has_test_data: bool


class Apply(Record):
    """Patch the blob `base`, and check that the result has the fingerprint `model`."""

    kind: Literal["apply"] = "apply"
    base: Digest
    patches: tuple[Digest, ...]
    model: Digest


class Applied(Record):
    kind: Literal["applied"] = "applied"
    weights: Blob


class Train(Record):
    kind: Literal["train"] = "train"
    card: Card
    weights: Digest
    config: Config
    recipe: Recipe
    seed: int
    residual: Digest | None  # what rounding left out of this node's earlier updates


class Trained(Record):
    kind: Literal["trained"] = "trained"
    update: Blob
    residual: Blob | None
    samples: Count


class Evaluate(Record):
    kind: Literal["evaluate"] = "evaluate"
    card: Card
    weights: Digest


class Evaluated(Record):
    """Accuracy on all the test data. A class that the model lacks counts as wrong."""

    kind: Literal["evaluated"] = "evaluated"
    accuracy: Share
    by_class: dict[str, Share]


class Failed(Record):
    kind: Literal["failed"] = "failed"
    reason: Text
    cause: Literal["input", "blob", "other"] = "other"  # "blob": one is missing or damaged


WorkerJob = Annotated[Survey | Create | Apply | Train | Evaluate, Field(discriminator="kind")]
WorkerResult = Annotated[Surveyed | Created | Applied | Trained | Evaluated | Failed, Field(discriminator="kind")]


def attempt(run: Callable[..., Record], *arguments: Any) -> Record:
    """Turn the faults that a job can meet into `Failed`. Our own bugs still raise."""
    try:
        return run(*arguments)
    except InputError as error:
        return Failed(reason=str(error)[:1000], cause="input")
    except (PeerError, FileNotFoundError) as error:
        return Failed(reason=str(error)[:1000], cause="blob")
