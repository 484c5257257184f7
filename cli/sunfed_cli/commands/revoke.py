"""`sunfed revoke`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sunfed_cli.options import Fleet, Node
from sunfed_cli.service_user import become_owner


def command(
    node: Node,
    fleet: Fleet,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even if a class would go with the node.")] = False,
) -> None:
    """Take a node's access away for good, and its statistics out of the model.

    If a class would go with them, it is named and you are asked. The access ends at once, whatever you answer.
    """
    from sunfed_cli.broker_advice import broker_advice
    from sunfed_coordinator import orders
    from sunfed_coordinator.enrolment import fleet_folder as enrolment

    become_owner(fleet)
    target = enrolment.Fleet(fleet)
    # A stolen board must not stay connected while a question waits, or because a script cannot answer one.
    advice = broker_advice(target.broker, target.deny(node))
    state_dir = target.state_dir()
    loss = _loss(state_dir, node)
    if loss and not yes:
        orders.retire(state_dir, node)
        print(f"{node} has lost its access, and counts as retired for now.", advice, sep="\n", flush=True)
        _confirm(node, loss)
    elif loss:
        print(loss)
    orders.revoke(state_dir, node)
    print(f"Revoked {node}. The coordinator ignores it from now on.")
    if yes or not loss:
        print(advice)


def _loss(state_dir: Path, node: str) -> str:
    """In words, what the model would lose for good, if anything."""
    import sqlite3

    from sunfed.errors import InputError
    from sunfed.formatting import printable
    from sunfed_coordinator.enrolment.sole_classes import sole_classes

    try:
        classes = sole_classes(state_dir, node)
    except (InputError, sqlite3.Error, ValueError) as error:
        return f"Classes may go with {node}, but the coordinator's state cannot be read to tell ({error})."
    if not classes:
        return ""
    return f"No other node teaches these classes, so they go with {node}: {printable(', '.join(classes))}."


def _confirm(node: str, loss: str) -> None:
    from sunfed.errors import InputError

    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(
            f"{loss} Add --yes to remove its share. To keep it, do nothing: it is as after `sunfed retire {node}`."
        )
    print(loss)
    if not typer.confirm("Remove its share of the model for good?"):
        print(f"{node} stays retired, and what it has taught is kept.")
        raise typer.Exit(1)
