"""Users' own code, named `my_module:name`. Such names come from local settings, never from the network."""

import importlib
import os
import sys
from typing import Any

from sunfed.errors import InputError

PATTERN = r"^[A-Za-z_][\w.]*:[A-Za-z_]\w*$"


def load(spec: str, key: str) -> Any:
    """Import `spec`, the value of the setting `key`, from the installed packages or the working directory."""
    module, _, name = spec.partition(":")
    if (here := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(here)
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise InputError(
            f"{key} = {spec!r}: {error}. Run from the folder that holds {module.replace('.', '/')}.py, "
            f"or add it to PYTHONPATH, and define {name} there."
        ) from error
