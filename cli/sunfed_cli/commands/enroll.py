"""`sunfed enroll`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sunfed_cli.options import Fleet, Overrides
from sunfed_cli.service_user import become_owner


def command(
    node: Annotated[str, typer.Argument(metavar="NODE", help="A name that this fleet has never used.")],
    fleet: Fleet,
    power: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="mains, or battery with its rig in --set power.KEY=VALUE.")
    ] = None,
    request: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Sign a board's node.csr, so that its key never leaves it.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Admit a node, and write its folder.

    Paths in --set are the node's own: relative ones start from its folder.
    """
    from shlex import quote

    from sunfed.config.loader import merge, parse_overrides
    from sunfed.keys import AGENT_FILE
    from sunfed_coordinator.enrolment import fleet_folder as enrolment
    from sunfed_coordinator.enrolment.authority import read_request

    typed = merge(parse_overrides(overrides or ()), {} if power is None else {"power": {"source": power}})
    key = read_request(request) if request else None
    become_owner(fleet)
    folder = enrolment.Fleet(fleet).enroll(node, typed, lambda table: _check(table, typed, fleet), key)
    print(f"Enrolled {node} in {folder}.")
    if "power" not in typed:
        print(f"Fill in [power] in {folder / AGENT_FILE}: the agent does not start without it.")
    print(f"On its board:     sudo sunfed provision {node}    (after copying the folder there)")
    if not request:
        print(f"On this machine:  sunfed agent --config {quote(str(folder / AGENT_FILE))}")


def _check(table: dict[str, Any], typed: dict[str, Any], fleet: Path) -> None:
    """Refuse now what the agent would refuse on its pole."""
    from sunfed.config.loader import merge, validate
    from sunfed.errors import InputError
    from sunfed_agent.settings import AgentSettings

    table = merge(table, {} if "power" in typed else {"power": {"source": "mains"}})  # it is filled in on the board
    if validate(AgentSettings, table, fleet / "coordinator.toml", typed, needs_data=False).power.source == "trace":
        raise InputError("power.source = 'trace' would have a board spend sun that is not there. Use mains or battery.")
