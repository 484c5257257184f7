"""`sunfed agent`."""

from sunfed_cli.options import Config


def command(config: Config) -> None:
    """Learn on this node within its energy budget, until stopped."""
    from sunfed.config.loader import read_toml, validate
    from sunfed.logs import log_to_stderr
    from sunfed_agent.service import serve
    from sunfed_agent.settings import AgentSettings
    from sunfed_cli.sensor_factory import sensor_factory

    settings = validate(AgentSettings, read_toml(config), config, needs_data=False)
    log_to_stderr()
    serve(settings, sensor_factory(settings, config))
