"""The coordinator's settings."""

from pydantic import Field

from sunfed.config.loader import Location
from sunfed.config.task import ComputeSettings, TaskSettings
from sunfed.protocol.history import KEPT_DAYS
from sunfed.records import Record
from sunfed.service.mqtt import BrokerSettings
from sunfed_coordinator.state.trial import Trial

USUAL_PAGE_PORT = 8470


class PageSettings(Record):
    enabled: bool = Field(True, description="Serve the live page and the metrics")
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on. There is no login")
    port: int | None = Field(
        None, ge=0, le=65535, description=f"If not set: {USUAL_PAGE_PORT}, or a free port when that is taken"
    )
    names: tuple[str, ...] = Field((), description="Host names that it may be reached by, beside localhost")


class CoordinatorSettings(Trial):
    state_dir: Location = Field("state", validate_default=True, description="Holds the store and the models")
    keep_days: float = Field(KEPT_DAYS, ge=1, le=36500, description="History older than this is deleted")
    broker: BrokerSettings = Field(BrokerSettings(), description="Where nodes are met")
    page: PageSettings = Field(PageSettings(), description="The live page and the metrics")
    task: TaskSettings = Field(TaskSettings(), description="What the fleet learns")
    compute: ComputeSettings = Field(ComputeSettings(), description="For creating and evaluating models")
