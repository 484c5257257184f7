"""The coordinator's settings."""

from typing import Annotated

from pydantic import Field

from sunfed.link import BrokerSettings
from sunfed.settings import Location
from sunfed.task import ComputeSettings, TaskSettings
from sunfed_coordinator.trial import Trial


class CoordinatorSettings(Trial):
    state_dir: Annotated[Location, Field(validate_default=True)] = "state"
    broker: BrokerSettings = BrokerSettings()
    task: TaskSettings = TaskSettings()
    compute: ComputeSettings = ComputeSettings()
