"""The backbone that came on a node's card. Its offers list it like any model that it holds, so it is not sent again."""

import logging
from pathlib import Path

from sunfed.protocol.jobs import Held
from sunfed.storage import backbone_file
from sunfed.storage.blobs import Blobs
from sunfed_agent.node.state import NodeState

logger = logging.getLogger(__name__)

REMEDY = "Make a new one with `sunfed export FLEET --backbone`"


class FlashedBackbone:
    """The file is only ever read, so it serves again if the node loses its state."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._untried: Held | None = None

    def added_to(self, state: NodeState, blobs: Blobs) -> NodeState:
        """Give the backbone to a node that holds no model yet, and is fetching none."""
        if state.held or state.duty:
            return state
        try:
            self._untried = backbone_file.unpack(self._path, blobs)
        except FileNotFoundError:
            return state
        except (OSError, ValueError) as error:
            logger.warning("%s is ignored, and the backbone will be downloaded: %s. %s", self._path, error, REMEDY)
            return state
        return state.changed(held={"backbone": self._untried})

    def review(self, state: NodeState) -> None:
        """Say whether it served, which only the first invitation shows."""
        if not (self._untried and state.duty):
            return
        if any(route.base == self._untried.model for route in state.duty.invitation.routes.values()):
            logger.info("The backbone in %s is used, which saves its download", self._path)
        else:
            logger.warning("%s is ignored, since the fleet's backbone is another or much newer. %s", self._path, REMEDY)
        self._untried = None
