"""How far learning has come, and the one job that moves it on. Tensors stay in blobs."""

from typing import Literal

from sunfed.protocol.history import Score
from sunfed.protocol.jobs import ModelCard
from sunfed.protocol.jobs import Held
from sunfed.protocol.jobs import Work
from sunfed.records import Blob
from sunfed.records import Record
from sunfed_coordinator.state.trial import Trial
from sunfed_coordinator.state.versions import Version


class ModelRecord(Record):
    """A model that is, or may be, adopted."""

    weights: Version  # the whole of it or, if there is a backbone, its head
    backbone: Version | None = None
    round: int = 0
    score: Score | None = None
    ranges: str | None = None  # the blob of its activations' ranges

    def parts(self) -> tuple[Held, ...]:
        return tuple(version.held() for version in (self.backbone, self.weights) if version)

    def blobs(self) -> set[str]:
        return self.weights.blobs() | (self.backbone.blobs() if self.backbone else set()) | {self.ranges or ""}


class GlobalState(Record):
    stage: Literal["train", "head", "rest"]
    trained: Version  # what gradient training moves: a whole model, or a backbone
    backbone: Version | None = None  # the generation that statistics and the head are for
    total: str | None = None  # the blob of the fleet's summed statistics
    head: Version | None = None
    optimiser: str | None = None  # the blob of the stage's momentum and moving average
    steps: int = 0  # in this stage
    serial: int = 0  # counts every step, and so gives a late update its age
    lineage: int = 0  # rises when gradients of earlier weights no longer apply
    due: bool = False  # there is something new to nominate
    forced: bool = False  # adopt the next candidate whatever its score
    withdrawn_round: int = -1  # heads up to this round may rest on a revoked node's statistics
    nominated: Version | None = None  # the latest candidate, which the next one is a patch of
    candidate: ModelRecord | None = None
    adopted: ModelRecord | None = None
    earlier: tuple[ModelRecord, ...] = ()  # oldest first
    best: float = 0.0  # the stage's best validation
    stale: int = 0  # validations since then
    settled_samples: int = 0  # the fleet's data when learning last came to rest
    tuned_samples: int = 0  # and when fine-tuning last began

    def subject(self, work: Work) -> str:
        """What work of a kind refers to. An update counts only while this stays the same."""
        if work == "statistics":
            return self.backbone.model if self.backbone else ""
        if work == "check":
            return " ".join(model.weights.model for model in (self.candidate, self.adopted) if model)
        return f"{self.stage} {self.lineage}"

    def is_one_generation(self) -> bool:
        """Whether the candidate, the adopted model and the summed statistics all rest on the same features."""
        backbones = (model and model.backbone for model in (self.candidate, self.adopted))
        return bool(self.total) and all(it and it.model == self.subject("statistics") for it in backbones)

    def begin(self, stage: str, **fields: object) -> "GlobalState":
        fresh = {"optimiser": None, "steps": 0, "best": 0.0, "stale": 0, "lineage": self.lineage + 1}
        return self.changed(stage=stage, **fresh | fields)

    def adopt(self, model: ModelRecord, keep: int) -> "GlobalState":
        earlier, old = self.earlier, self.adopted
        if old and old.weights.model != model.weights.model:
            earlier += (old.changed(weights=old.weights.alone(), backbone=old.backbone and old.backbone.alone()),)
        return self.changed(adopted=model, earlier=earlier[max(0, len(earlier) - keep) :], forced=False)

    def published(self) -> set[str]:
        """The blobs that nodes may fetch."""
        holders = (self.trained, self.backbone, self.head, self.nominated, self.candidate, self.adopted, *self.earlier)
        return set().union(*(holder.blobs() for holder in holders if holder))

    def blobs(self) -> set[str]:
        return self.published() | {self.total or "", self.optimiser or ""}


class ClientUpdate(Record):
    """One node's share of a step."""

    node: str
    blob: str | None  # None takes the node's statistics out
    samples: int = 0  # that it trained on or, for statistics, that it may count
    age: int = 0
    replaces: str | None = None  # its earlier statistics
    ever_counted: bool = False  # when it is taken out: in this generation or another


Step = Work | Literal["begin", "grow", "nominate", "withdraw", "roll back", "give up"]


class Aggregate(Record):
    step: Step
    progress: GlobalState | Blob  # a bare blob is the first model
    card: ModelCard
    trial: Trial
    round: int  # the current one or, to roll back, the one to go back to
    parts: tuple[ClientUpdate, ...] = ()
    classes: tuple[str, ...] = ()  # that the fleet holds
    samples: int = 0  # likewise
    absent: tuple[str, ...] = ()  # the classes that the step has stopped waiting for


class Aggregated(Record):
    progress: GlobalState
    refused: dict[str, str] = {}  # node -> why
    counted: dict[str, tuple[str, ...]] = {}  # node -> the classes in its new statistics
    note: str = ""
