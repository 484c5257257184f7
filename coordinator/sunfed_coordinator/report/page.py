"""report.html: one file that asks for nothing from outside."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2

from sunfed.history import Hour, Round, Turn
from sunfed.store import Row, Store
from sunfed.units import DAY_S, WH_J
from sunfed_coordinator.report import figures

MAX_NODES = 24  # the CSV tables hold the rest
MAX_SPELLS = 100


class Spell(NamedTuple):
    """Successive turns of one node with the same outcome."""

    day: float
    turns: int
    margin_wh: float
    energy_j: float
    trained: bool
    outcome: str


def write_page(store: Store, path: Path, headlines: Mapping[str, str], caveats: Sequence[str]) -> None:
    hours, turns = _by_node(store.history(Hour)), _by_node(store.history(Turn))
    names = sorted(hours.keys() | turns.keys())
    nodes = [
        {"name": name, "figure": hours[name] and figures.node(hours[name], turns[name]), "spells": _spells(turns[name])}
        for name in names[:MAX_NODES]
    ]
    template = (files(__package__) / "page.html").read_text(encoding="utf-8")
    page = (
        jinja2.Environment(autoescape=True, trim_blocks=True)
        .from_string(template)
        .render(
            plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
            headlines=headlines,
            caveats=caveats,
            accuracy=figures.accuracy(list(store.history(Round))),
            nodes=nodes,
            hidden_nodes=len(names) - len(nodes),
            max_spells=MAX_SPELLS,
        )
    )
    path.write_text(page, encoding="utf-8")


def _by_node(rows: Iterable[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.owner].append(row)
    return grouped


def _spells(turns: Iterable[Row]) -> list[Spell]:
    spells = []
    for outcome, group in itertools.groupby(turns, _outcome):
        rows = list(group)
        first, energy_j = rows[0], sum(row.record.energy_j for row in rows)
        margin_wh, trained = first.record.margin_j / WH_J, first.record.work is not None
        spells.append(Spell(first.at_s / DAY_S, len(rows), margin_wh, energy_j, trained, outcome))
    return spells


def _outcome(row: Row) -> str:
    return "; ".join(filter(None, [row.record.did, row.record.reason]))
