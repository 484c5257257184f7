"""Gives each node its sun. pandas and pvlib are imported only when a file is read."""

import logging
import math
from datetime import datetime
from pathlib import Path

import numpy as np

from sunfed.errors import InputError
from sunfed.units import DAY_S
from sunfed_emulator.solar.settings import NONE, SYNTHETIC, SolarSettings
from sunfed_emulator.solar.sun import Sun, floats
from sunfed_emulator.solar.synthetic import synthetic_suns

log = logging.getLogger(__name__)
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
            shared[trace] = _plain(trace, settings, days, span)
    made = synthetic_suns(settings, (node for node, trace in enumerate(traces) if trace == SYNTHETIC), span, seed)
    return [next(made) if trace == SYNTHETIC else shared[trace] for trace in traces]


def _plain(path: str, settings: SolarSettings, days: float, span: range) -> Sun:
    rows = [line.split(",") for line in Path(path).read_text().split()[1:]]
    step_s = (datetime.fromisoformat(rows[1][0]) - datetime.fromisoformat(rows[0][0])).total_seconds()
    power_w = np.array([float(row[1]) for row in rows]).reshape(-1, round(DAY_S / step_s))
    if days > len(power_w) and not settings.repeat:
        raise InputError(f"{path} is shorter than the run. Set solar.repeat = true.")
    if settings.daily_wh is not None:
        power_w *= settings.daily_wh / 24 / power_w.mean()
    first = [row[0][:10].endswith(settings.start or "") for row in rows].index(True) // power_w.shape[1]
    return Sun(span.start * DAY_S, step_s, floats(power_w[(first + np.array(span)) % len(power_w)]))
