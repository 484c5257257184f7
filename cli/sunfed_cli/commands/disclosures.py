"""`sunfed disclosures`."""

from pathlib import Path
from typing import Annotated

import typer

from sunfed_cli.options import Json


def command(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An agent's file. [default: the one installed here]")
    ] = None,
    last: Annotated[int, typer.Option(min=0, help="List only this many of the newest; 0 lists all.")] = 0,
    as_json: Json = False,
) -> None:
    """List what has left this node: when, what kind, over how many samples, and how many bytes."""
    import json

    from sunfed_cli import disclosure_view

    found = disclosure_view.read(config, last)
    print(json.dumps(found, indent=2) if as_json else "\n".join(disclosure_view.lines(found)))
