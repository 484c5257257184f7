"""`sunfed coordinator`."""

from sunfed_cli.options import Config


def command(config: Config) -> None:
    """Hold rounds for a fleet, until stopped."""
    from sunfed.logs import log_to_stderr
    from sunfed_coordinator.service import serve

    log_to_stderr()
    serve(config)
