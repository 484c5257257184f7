"""Options that several subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting; may be repeated.")
]
Config = Annotated[Path, typer.Option("--config", metavar="FILE", help="The service's TOML file.")]
Fleet = Annotated[Path, typer.Option("--fleet", metavar="DIR", help="The folder that `sunfed init` made.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Node = Annotated[str, typer.Argument(metavar="NODE", help="The node's name.")]
