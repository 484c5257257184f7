"""What the coordinator remembers of its own labelled pictures, and of those that wait for a label."""

from sunfed.protocol.jobs import Labels
from sunfed.records import Record

DESK = "@desk"  # stands where a node's name would; no node can have it
DESK_KEY, GUESSES_KEY = "desk", "guesses"


class Listing(Record):
    """How the coordinator's data folder looked just now."""

    stamp: str  # changes when any picture in train/ or in the inbox does
    labelled: int = 0
    waiting: int = 0  # in the inbox


class Desk(Record):
    labels: Labels = Labels()
    read_for: str = ""  # the listing and the models that `labels` were last read for
    waiting: int = 0  # pictures in the inbox
    fault: str = ""  # why the folder could not be read. The labels from before still count
    unused: str = ""  # why labelled pictures are there, and are not learnt from


class Guesses(Record):
    """Stored apart, since they are many."""

    by_file: dict[str, str] = {}
