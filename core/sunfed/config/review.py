"""Pictures that a node sends for labelling: its own limit on them, and their names at the desk."""

import re
from typing import Literal, NamedTuple, get_args

from pydantic import Field

from sunfed.records import Record

Reason = Literal["unsure", "unlike", "rare", "random"]
# Folders of the coordinator's `task.data`, beside train/<class>/. Each holds a folder for each node.
INBOX, SKIPPED = "review", "skipped"

_NAME = re.compile(rf"(.+)_(\d{{8}}T\d{{6}}Z)_({'|'.join(get_args(Reason))})_[0-9a-f]{{16}}\.(jpg|png)")


class ReviewSettings(Record):
    frames_per_day: int = Field(
        0, ge=0, le=1000, description="The most pictures that leave the node for labelling in any 24 hours"
    )


class Origin(NamedTuple):
    """What a picture's name says. It survives a move between folders, so nothing else has to track the picture."""

    node: str
    taken: str  # in UTC, as 20270102T143000Z
    reason: str

    @classmethod
    def of(cls, file_name: str) -> "Origin | None":
        """None for a picture that no node sent."""
        return cls(*found.groups()[:3]) if (found := _NAME.fullmatch(file_name)) else None

    def file_name(self, key: int, suffix: str) -> str:
        return f"{self.node}_{self.taken}_{self.reason}_{key:016x}{suffix}"
