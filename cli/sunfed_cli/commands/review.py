"""`sunfed review`."""

from pathlib import Path
from typing import Annotated

import typer

from sunfed_cli.service_user import become_owner


def command(
    place: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]", help="A fleet's folder, or a coordinator's file. [default: the one installed here]"
        ),
    ] = None,
    fleet: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder that `sunfed init` made.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A coordinator's file.")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="[default: 8471, or a free port when that is taken]")
    ] = None,
) -> None:
    """Label the pictures that nodes have sent, on a page in the browser."""
    from contextlib import suppress

    from sunfed.logs import log_to_stderr
    from sunfed_cli import places
    from sunfed_coordinator.desk import server
    from sunfed_coordinator.desk.labelling import Labelling

    settings_file = places.coordinator_file(places.one_of(place, fleet, config))
    become_owner(settings_file.parent)
    log_to_stderr()
    labelling = Labelling(settings_file)
    with server.listen(labelling, port) as page, suppress(KeyboardInterrupt):
        print(f"Pictures waiting in {labelling.folder.inbox}: {labelling.sheet()['waiting']}")
        print(f"Label them at {page.address}\nKeep that address to yourself. Ctrl-C ends this.", flush=True)
        page.serve_forever()
