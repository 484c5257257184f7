"""What `revoke` and `retire` say about the broker."""

from pathlib import Path

from sunfed_coordinator.enrolment.broker import REVOKED_FILE, RULES_FILE


def broker_advice(broker_folder: Path, reloaded: bool) -> str:
    if reloaded:
        return "The broker on this machine was told to reload, which cuts the node off."
    return (
        "No running broker was found here. One that is running lets the node connect, to no effect, until you:\n"
        f"  1. copy {broker_folder / RULES_FILE} and {broker_folder / REVOKED_FILE} to its folder, if elsewhere\n"
        "  2. run `sudo systemctl reload sunfed-broker` on its host, or send Mosquitto SIGHUP"
    )
