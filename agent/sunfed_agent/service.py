"""`sunfed agent`: the node on a real broker, with a worker process for torch."""

import logging
from collections.abc import Callable
from pathlib import Path

from sunfed.history import Turn
from sunfed.profile import load_profile
from sunfed.radio import Radio
from sunfed.records import Record
from sunfed.service import Service
from sunfed.task import Workbench
from sunfed_agent.node import Node, NodeSetup
from sunfed_agent.power.sensor import Sensor
from sunfed_agent.sensing import SensingNode
from sunfed_agent.settings import AgentSettings

logger = logging.getLogger(__name__)


def serve(settings: AgentSettings, make_sensor: Callable[[float], Sensor]) -> None:
    """Run until stopped. `make_sensor` is given the node's time at the start."""
    folder, profile, radio = Path(settings.state_dir), load_profile(settings.profile), Radio(**dict(settings.radio))
    bench = Workbench(task=settings.task, compute=settings.compute, seed=settings.seed, folder=str(folder / "work"))
    service = Service(settings.name, folder, settings.broker, bench, settings.shard)
    node = Node(NodeSetup(settings.name, settings.budget, profile, lambda _turn: radio), service.saved())
    now_s = service.clock.now_s()
    sensor = make_sensor(now_s)

    def observe(row: Record) -> None:
        if isinstance(row, Turn):
            outcome = f"trained {row.config} for about {row.energy_j:.3g} J" if row.config else "sat out"
            logger.info("Round %s: %s%s", row.round or "-", outcome, row.reason and f" ({row.reason})")

    logger.info("Node %s, with %s costs for %s. Waiting for its window", settings.name, profile.source, profile.board)
    service.run(SensingNode(node, sensor, now_s), observe, lambda: True)
