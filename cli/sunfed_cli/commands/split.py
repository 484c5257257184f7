"""`sunfed split`."""

from pathlib import Path
from typing import Annotated

import typer

from sunfed_cli.options import Overrides


def command(
    data: Annotated[Path, typer.Argument(help="A folder that holds train/<class>/, and perhaps test/<class>/.")],
    nodes: Annotated[int, typer.Option(min=1, max=100_000, help="How many boards.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, to hold one for each board.")],
    seed: int = 0,
    overrides: Overrides = None,
) -> None:
    """Deal a labelled dataset out to boards: two classes each, or as task.classes_per_node or task.dirichlet say."""
    from sunfed.config.loader import parse_overrides, validate
    from sunfed.data.split_folder import SplitSettings, split

    table = {"task": {"name": "folder", "data": str(data.absolute())}}
    settings = validate(SplitSettings, table, data, parse_overrides(overrides or ()))
    for folder, summary in split(settings.task, nodes, seed, out):
        print(f"{folder}: {summary}")
