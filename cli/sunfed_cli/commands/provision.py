"""`sunfed provision`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path | None, typer.Argument(help="The node's folder from `sunfed enroll`.")] = None,
    new_key: Annotated[bool, typer.Option("--new-key", help="Give up this board's identity first.")] = False,
) -> None:
    """Give an installed board its key, or the folder that was enrolled for it."""
    import os

    from sunfed.errors import InputError
    from sunfed.logs import log_to_stderr
    from sunfed_agent.board.provision import Board

    if folder and new_key:
        raise InputError(f"--new-key would discard the key that {folder} may be for. Run the two one after the other.")
    log_to_stderr()
    os.umask(0o022)  # the agent's user must read what root writes here
    board = Board()
    if new_key:
        board.renew()
    board.boot()
    if folder:
        board.adopt(folder)
    if board.config.exists():
        print("This board is enrolled. Check it with `sudo sunfed doctor`, then: sudo systemctl restart sunfed-agent")
    else:
        print(f"This board waits to be enrolled. Take {board.request} to `sunfed enroll NODE --request FILE`.")
