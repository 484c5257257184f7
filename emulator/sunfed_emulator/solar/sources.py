"""Gives each node its sun."""

import logging
import math
from pathlib import Path

from sunfed.errors import InputError
from sunfed.units import DAY_S
from sunfed_emulator.solar.fitting import sun_from_file
from sunfed_emulator.solar.settings import NONE, SYNTHETIC, SolarSettings
from sunfed_emulator.solar.sun import Sun
from sunfed_emulator.solar.synthetic import synthetic_suns

logger = logging.getLogger(__name__)
MARGIN_DAYS = 2  # a run's last round, and a forecast made in it, reach past its end


def suns(settings: SolarSettings, nodes: int, days: float, warmup_days: int, seed: int) -> list[Sun]:
    """Cover the warm-up, the run and a margin. Nodes that name the same file share one `Sun`."""
    traces = (settings.trace,) * nodes if isinstance(settings.trace, str) else settings.trace
    if len(traces) != nodes:
        raise InputError(f"solar.trace lists {len(traces)} files for {nodes} nodes. Give one file, or one per node.")
    span = range(-warmup_days, math.ceil(days) + MARGIN_DAYS)
    dark = Sun(span.start * DAY_S, len(span) * DAY_S, (0.0,))
    shared = {NONE: dark}
    for trace in dict.fromkeys(traces):
        if trace not in (NONE, SYNTHETIC):
            shared[trace] = sun_from_file(Path(trace), settings, days, span)
            for note in shared[trace].notes:
                logger.warning("%s", note)
    made = synthetic_suns(settings, (node for node, trace in enumerate(traces) if trace == SYNTHETIC), span, seed)
    return [next(made) if trace == SYNTHETIC else shared[trace] for trace in traces]
