"""Finds the fleet or the node that a command is about."""

import os
from pathlib import Path

from sunfed.errors import InputError
from sunfed_coordinator.saved_model import CONFIG_NAME

INSTALLED_FLEET = Path("/var/lib/sunfed-fleet")


def one_of(*places: Path | None) -> Path | None:
    given = [path for path in places if path]
    if len(given) > 1:
        raise InputError(f"{given[0]} and {given[1]} were both given. Give one of the folder, --fleet and --config.")
    return given[0] if given else None


def coordinator_file(place: Path | None) -> Path:
    """Accept a fleet's folder, or the file itself."""
    folder = place or INSTALLED_FLEET
    if folder.is_dir() and not os.access(folder, os.X_OK):
        raise InputError(f"{folder} is closed to this user. Run this with sudo.")
    if not (config := folder if folder.is_file() else folder / CONFIG_NAME).is_file():
        raise InputError(f"{folder} holds no {CONFIG_NAME}. Give the folder that `sunfed init` made.")
    return config
