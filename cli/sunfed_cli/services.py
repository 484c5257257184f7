"""`sunfed coordinator` and `sunfed agent`."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[Path, typer.Option("--config", metavar="FILE", help="The service's TOML file.")]


def coordinator(config: Config) -> None:
    """Hold rounds for a fleet, until stopped."""
    from sunfed.settings import read_toml, validate
    from sunfed_coordinator.service import serve
    from sunfed_coordinator.settings import CoordinatorSettings

    settings = validate(CoordinatorSettings, read_toml(config), config)
    _log_to_stderr()
    serve(settings)


def agent(config: Config) -> None:
    """Learn on this node within its energy budget, until stopped."""
    from sunfed.settings import read_toml, validate
    from sunfed_agent.power.sensor import Mains
    from sunfed_agent.service import serve
    from sunfed_agent.settings import AgentSettings

    settings = validate(AgentSettings, read_toml(config), config)
    _log_to_stderr()
    if settings.power.source == "mains":
        serve(settings, lambda _now_s: Mains())
    else:  # an agent may not import the emulator, so the two meet here
        from sunfed_emulator.replay import Replay, ReplaySettings

        solar = validate(ReplaySettings, {"solar": settings.solar}, config).solar
        serve(settings, partial(Replay, settings.power, solar, settings.seed))


def _log_to_stderr() -> None:
    logging.basicConfig(format="%(levelname)s %(message)s")
    for package in ("sunfed", "sunfed_agent", "sunfed_coordinator"):
        logging.getLogger(package).setLevel(logging.INFO)
