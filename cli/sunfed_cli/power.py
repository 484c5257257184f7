"""Opens an agent's power source. An agent may not import the emulator, so the two meet here."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from sunfed.settings import validate
from sunfed_agent.power.sensor import Mains, Sensor
from sunfed_agent.settings import AgentSettings


def sensor_factory(settings: AgentSettings, config: Path) -> Callable[[float], Sensor]:
    """The factory is given the node's time at the start."""
    if settings.power.source == "mains":
        return lambda _now_s: Mains()
    from sunfed_emulator.replay import Replay, ReplaySettings

    solar = validate(ReplaySettings, {"solar": settings.solar}, config).solar
    return partial(Replay, settings.power, solar, settings.seed)
