"""`sunfed doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from sunfed_cli.options import Config, Json
from sunfed_cli.service_user import become_owner


def command(
    config: Config = Path("/etc/sunfed/agent.toml"),
    suspend: Annotated[
        bool, typer.Option("--suspend", help="Really suspend for 30 s. If the board wakes, the agent may suspend it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check a board. The exit status is 1 if anything fails."""
    import json
    import logging

    from sunfed.config.loader import read_toml, validate
    from sunfed.formatting import printable
    from sunfed_agent.board import doctor
    from sunfed_agent.settings import AgentSettings

    settings = validate(AgentSettings, read_toml(config), config, needs_data=False)
    if doctor.needs_data(settings):
        validate(AgentSettings, read_toml(config), config)
    logging.basicConfig(level=logging.ERROR)  # each warning comes back as a failed check
    become_owner(Path(settings.state_dir))
    checks = []
    for check in doctor.examine(settings, suspend):
        checks.append(check)
        if not as_json:
            detail = printable(check.detail)  # it may quote a device or a peer
            print(f"{'ok' if check.ok else 'FAIL':4}  {check.name:12}  {detail}", flush=True)
            if not check.ok:
                print(f"{'':20}{check.remedy}", flush=True)
    if as_json:
        print(json.dumps([check._asdict() for check in checks], indent=2))
    raise typer.Exit(0 if all(check.ok for check in checks) else 1)
