"""`sunfed revoke`."""

from typing import Annotated

import typer

from sunfed_cli.options import Fleet
from sunfed_cli.service_user import become_owner


def command(node: Annotated[str, typer.Argument(metavar="NODE", help="The node's name.")], fleet: Fleet) -> None:
    """Take a node's access away for good, and its statistics out of the model."""
    from sunfed_coordinator.enrolment import fleet_folder as enrolment
    from sunfed_coordinator.enrolment.broker import REVOKED_FILE, RULES_FILE

    become_owner(fleet)
    target = enrolment.Fleet(fleet)
    reloaded = target.revoke(node)
    print(f"Revoked {node}. The coordinator ignores it from now on.")
    if reloaded:
        print("The broker on this machine was told to reload, which cuts the node off.")
    else:
        print(
            "No running broker was found here. One that is running lets the node in until you:",
            f"1. copy {target.broker / RULES_FILE} and {target.broker / REVOKED_FILE} to its folder, if elsewhere",
            "2. run `sudo systemctl reload sunfed-broker` on its host, or send Mosquitto SIGHUP",
            sep="\n  ",
        )
