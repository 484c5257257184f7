"""Which classes the fleet would lose with one node."""

from contextlib import closing
from pathlib import Path

from sunfed.protocol.messages import COORDINATOR
from sunfed.storage.store import FILE_NAME, Store
from sunfed_coordinator import orders
from sunfed_coordinator.state.roster import Roster


def sole_classes(state_dir: Path, node: str) -> list[str]:
    """A retired node still keeps a class in the model. A faulty one does not, nor one with too few samples of it."""
    revoked = set(orders.read(state_dir).revoked)
    if node in revoked or not (state_dir / FILE_NAME).exists():
        return []
    with closing(Store(state_dir, read_only=True)) as store:
        roster = Roster(store.load(COORDINATOR), lambda _save: None)
    if node not in roster.members:
        return []
    own = roster.holdings[node]
    in_head, only_held = set(own.counted), set(own.classes).difference(own.counted)
    for other in roster.members.keys() - revoked - {node}:
        if not roster.is_left_out(other):
            in_head.difference_update(roster.holdings[other].counted)
            only_held.difference_update(roster.holdings[other].classes)
    return sorted(in_head | only_held)
