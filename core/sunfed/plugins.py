"""Users' own code, named `my_module:name`. Such names come from local settings, never from the network."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from sunfed.errors import InputError

PATTERN = r"^[A-Za-z_][\w.]*:[A-Za-z_]\w*$"

PluginT = TypeVar("PluginT")


def known(name: str, built_in: Collection[str], own: str = "your own as my_module:name") -> str:
    """Validate a setting that names something built in, or a plug-in. `own` is how its message puts the latter."""
    if name not in built_in and not re.fullmatch(PATTERN, name):
        raise ValueError(f"it must be one of {', '.join(built_in)}, or {own}")
    return name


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


def selector(like: str = "sunfed") -> Callable[[PluginT], PluginT]:
    """Let a selector be named as a method. Its budget and recipe are those of the method `like`."""
    return partial(_mark, "selection", like)


def budget(like: str = "sunfed") -> Callable[[PluginT], PluginT]:
    """Let a budget be named as a method. Its selection and recipe are those of the method `like`."""
    return partial(_mark, "budget", like)


def role(spec: str, presets: Collection[str]) -> tuple[str, str]:
    """Return the choice that a method's plug-in replaces, and the preset that gives the others."""
    choice, like = getattr(load(spec, "method"), "sunfed_role", ("", ""))
    if not choice:
        raise InputError(f"method = {spec!r}: mark it with @sunfed.plugins.selector() or @sunfed.plugins.budget().")
    if like not in presets:
        raise InputError(f"method = {spec!r} is like {like!r}. Name one of: {', '.join(presets)}.")
    return choice, like


def _mark(choice: str, like: str, plugin: Any) -> Any:
    plugin.sunfed_role = choice, like
    return plugin
