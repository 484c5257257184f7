"""The operator's standing orders. They lie in a file, so they can be given while the coordinator is down."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from sunfed.blobs import write_atomically
from sunfed.settings import read_toml, validate
from sunfed_coordinator.trial import Orders

FILE_NAME = "orders.toml"


def read(state_dir: Path) -> Orders:
    path = state_dir / FILE_NAME
    return validate(Orders, read_toml(path), path) if path.exists() else Orders()


def amend(state_dir: Path, change: Callable[[Orders], Orders]) -> None:
    import tomli_w

    state_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(state_dir / "orders.lock"):
        text = tomli_w.dumps(change(read(state_dir)).model_dump(mode="json"))
        write_atomically(state_dir / FILE_NAME, text.encode())


def revoke(state_dir: Path, node: str) -> None:
    """Have the coordinator ignore a node, and take its statistics out of the model."""
    amend(state_dir, lambda orders: orders.changed(revoked=tuple(sorted({*orders.revoked, node}))))
