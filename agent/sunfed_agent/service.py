"""`sunfed agent`: the node on a real broker, with a worker process for torch."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from sunfed.history import Inferred, Slept, Turn
from sunfed.profile import load_profile
from sunfed.radio import Radio
from sunfed.records import Record
from sunfed.service import Service
from sunfed.task import Workbench
from sunfed_agent.means import NodeSetup
from sunfed_agent.node import Node
from sunfed_agent.power.sensor import Sensor
from sunfed_agent.sensing import SensingNode
from sunfed_agent.serving import Watcher
from sunfed_agent.settings import AgentSettings
from sunfed_agent.suspend import Suspender

logger = logging.getLogger(__name__)


def serve(settings: AgentSettings, make_sensor: Callable[[float], Sensor]) -> None:
    """Run until stopped. `make_sensor` is given the node's time at the start."""
    folder, profile, radio = Path(settings.state_dir), load_profile(settings.profile), Radio(**dict(settings.radio))
    bench = Workbench(task=settings.task, compute=settings.compute, seed=settings.seed, folder=str(folder / "work"))
    service = Service(settings.name, folder, settings.broker, bench, settings.shard)
    suspender, budget = Suspender(folder), settings.budget
    service.sleep = suspender.sleep
    if budget.suspend and not suspender.available:
        budget = budget.changed(suspend=False)  # so that the reserve counts on no sleep
        if settings.power.source not in ("mains", "trace"):
            logger.warning("This node will not suspend to save its battery until `sunfed doctor` has seen it wake")
    node = Node(NodeSetup(settings.name, budget, profile, lambda _turn: radio), service.saved())

    def note_inference(samples: int, time_s: float) -> None:
        service.log(Inferred(samples=samples, energy_j=time_s * profile.row("forward", 64).extra_w))

    now_s = service.clock.now_s()
    with closing(make_sensor(now_s)) as sensor, closing(Watcher(settings, note_inference)) as watcher:
        watcher.start()
        logger.info("Node %s, with %s costs for %s", settings.name, profile.source, profile.board)
        service.run(SensingNode(node, sensor, now_s), _log, lambda: True)


def _log(row: Record) -> None:
    if isinstance(row, Turn):
        outcome = f"{row.did}, for about {row.energy_j:.3g} J" if row.work else "sat out"
        logger.info("Round %s: %s%s", row.round or "-", outcome, row.reason and f" ({row.reason})")
    elif isinstance(row, Slept):
        logger.info("Sleeping for %.0f minutes: %s", row.duration_s / 60, row.reason)
