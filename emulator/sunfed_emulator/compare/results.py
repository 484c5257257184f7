"""What the finished runs show together: a row for each, means over seeds, and curves."""

import csv
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sunfed.units import WH_J
from sunfed_emulator.compare.plan import Run

Row = dict[str, Any]
CURVE_POINTS = 200


class Result(NamedTuple):
    run: Run
    folder: Path
    summary: dict[str, Any]


class Group(NamedTuple):
    """The finished runs that differ only by seed."""

    label: str
    method: str
    swept: dict[str, Any]
    results: list[Result]

    def values(self, key: str) -> list[float]:
        return [result.summary[key] for result in self.results if result.summary.get(key) is not None]

    def mean(self, key: str) -> float | None:
        """Over the runs that have the figure: `rounds_to_target` is absent from one that never got there."""
        return statistics.fmean(values) if (values := self.values(key)) else None

    def spread(self, key: str) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(values) if len(values := self.values(key)) > 1 else None


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    spread: np.ndarray


class Outcome(NamedTuple):
    """A column of the table, and a plot."""

    key: str
    title: str
    factor: float
    digits: int


_OUTCOMES = (
    Outcome("accuracy", "Accuracy, %", 100, 1),
    Outcome("learning_energy_j", "Energy, J", 1, 1),
    Outcome("bytes", "Traffic, MB", 1e-6, 1),
    Outcome("active_nodes", "Nodes a round", 1, 1),
    Outcome("participation_ratio", "Participation, %", 100, 1),
    Outcome("blackout_ratio", "Blackout, %", 100, 2),
    Outcome("awake_ratio", "Awake, %", 100, 1),
    Outcome("oracle_share", "Of the oracle, %", 100, 1),
    Outcome("jain_index", "Jain", 1, 2),
    Outcome("below_floor", "Below floor", 1, 1),
    Outcome("rounds_to_target", "Rounds to target", 1, 1),
)


def read_summary(folder: Path) -> dict[str, Any] | None:
    """None unless the run has finished."""
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
    except (OSError, ValueError):
        return None
    return summary | {"bytes": summary["bytes_up"] + summary["bytes_down"]}


def grouped(runs: Iterable[Run], results: Iterable[Result]) -> list[Group]:
    groups = {run.label: Group(run.label, run.scenario.method, run.swept, []) for run in runs}
    for result in results:
        groups[result.run.label].results.append(result)
    return [group for group in groups.values() if group.results]


def outcomes(groups: Sequence[Group]) -> list[Outcome]:
    """Those that say something about these runs."""
    scenario = groups[0].results[0].run.scenario
    idle = {"participation_ratio", "blackout_ratio", "awake_ratio"} if scenario.city else {"active_nodes"}
    if not any(any(group.values("below_floor")) for group in groups) and not scenario.city:
        idle.add("below_floor")
    if scenario.task.name == "none":
        idle.add("bytes")
    shown = [o for o in _OUTCOMES if o.key not in idle and any(group.values(o.key) for group in groups)]
    in_wh = Outcome("learning_energy_j", "Energy, Wh", 1 / WH_J, 1)
    large = max(group.mean(in_wh.key) or 0 for group in groups) > 10 * WH_J
    return [in_wh if large and outcome.key == in_wh.key else outcome for outcome in shown]


def table(groups: Sequence[Group]) -> list[dict[str, str]]:
    """Means and spreads as text, for the terminal and the page alike."""
    columns = outcomes(groups)
    return [
        {"Method": group.method, **{key: str(value) for key, value in group.swept.items()}}
        | {"Seeds": str(len(group.results))}
        | {outcome.title: _cell(group, outcome) for outcome in columns}
        for group in groups
    ]


def _cell(group: Group, outcome: Outcome) -> str:
    figures = (group.mean(outcome.key), group.spread(outcome.key))
    text = " ± ".join(f"{figure * outcome.factor:,.{outcome.digits}f}" for figure in figures if figure is not None)
    having = len(group.values(outcome.key))
    return "-" if not having else text if having == len(group.results) else f"{text} ({having} of {len(group.results)})"


def figure_keys(results: Iterable[Result]) -> list[str]:
    pairs = (pair for result in results for pair in result.summary.items())
    numeric = (key for key, value in pairs if value is None or type(value) in (int, float))
    return [key for key in dict.fromkeys(numeric) if key not in ("version", "seed", "model")]


def mean_row(group: Group, keys: Sequence[str]) -> Row:
    row = {"method": group.method, **group.swept, "seeds": len(group.results)}
    for key in keys:
        row |= {key: row.get(key, group.mean(key)), f"{key}_sd": group.spread(key)}
    return row | {"reached_target": len(group.values("rounds_to_target"))}


def read_rounds(folder: Path) -> dict[str, np.ndarray]:
    """The columns of a run's rounds.csv that are plotted, with NaN for an empty cell. Task `none` has no rounds."""
    rows = []
    if (folder / "rounds.csv").exists():
        with (folder / "rounds.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
    names = ("round", "day", "accuracy", "updates", "learning_energy_j", "bytes_up", "bytes_down")
    columns = {name: np.array([float(row[name] or "nan") for row in rows]) for name in names}
    return columns | {"bytes": columns["bytes_up"] + columns["bytes_down"]}


def curve(histories: Sequence[dict[str, np.ndarray]], x: str, y: str, at: np.ndarray | None = None) -> Curve | None:
    """The mean of `y` over seeds, from where all have one. Each holds its latest value, after its end too."""
    series = [(rounds[x][known], rounds[y][known]) for rounds in histories if (known := ~np.isnan(rounds[y])).any()]
    if not series:
        return None
    if at is None:
        at = np.unique(np.concatenate([xs for xs, _ in series]))
        at = at[np.unique(np.linspace(0, len(at) - 1, CURVE_POINTS).round().astype(int))]
    at = at[at >= max(xs[0] for xs, _ in series)]
    held = np.array([ys[np.searchsorted(xs, at, side="right") - 1] for xs, ys in series])
    return Curve(at, held.mean(axis=0), held.std(axis=0, ddof=1 if len(series) > 1 else 0))
