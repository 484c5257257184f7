"""What the page shows, as data: one sheet for the fleet and one for each node, live or in a report."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby, islice
from typing import Any, NamedTuple

from sunfed import formatting
from sunfed.protocol.history import LABELS, Hour, Round, Slept, Totals, Turn
from sunfed.protocol.messages import COORDINATOR
from sunfed.protocol.model_card import TrainConfig
from sunfed.service.status import Overview, Timeline
from sunfed.storage.store import Row, Store
from sunfed.units import HOUR_S, WH_J
from sunfed_coordinator.report import count_plots, counts, csv_tables, figures
from sunfed_coordinator.report.stored_fleet import StoredFleet
from sunfed_coordinator.state.node_reports import NodeTotals

Sheet = dict[str, Any]

MAX_ROUNDS = 500
MAX_METERED, SEARCHED_TURNS = 500, 5000
MAX_POINTS = 2000  # of one node's plot
MAX_SPELLS = 100
MAX_TABLE_ROWS = 200  # of stations, or of counts
SEARCHED_NODE_TURNS = 25_000


class Section(NamedTuple):
    """A plot, with a table folded away under it."""

    heading: str
    figure: figures.Figure
    caption: str = ""  # of the table
    rows: Sequence[Mapping[str, str]] = ()
    note: str = ""
    wide: bool = True

    def as_data(self) -> Sheet:
        table = (
            {"headings": list(self.rows[0]), "rows": [list(row.values()) for row in self.rows]} if self.rows else None
        )
        return self._asdict() | {"rows": table, "figure": self.figure if self.figure["data"] else None}


def fleet(stored: StoredFleet, view: Overview) -> Sheet:
    store, sums = stored.store, stored.totals_by_node
    rounds, totals = (store.spread(kind, COORDINATOR, MAX_ROUNDS) for kind in (Round, Totals))
    metered = [row for row in store.newest(Turn, None, SEARCHED_TURNS) if row.record["metered_j"] is not None]
    by_node = {node.name: sums[node.name] for node in view.nodes if node.name in sums}
    worked = [row for row in rounds if row.record["work"] != LABELS]  # the desk's own rounds invite nobody
    if rounds and not worked and not any(it.updates or it.sat_out for it in by_node.values()):
        by_node = {}
    plots = {
        "Accuracy by round": figures.accuracy_by_round(rounds),
        "Accuracy by energy": figures.accuracy_by_energy(rounds if worked else [], totals),
        "Accuracy by class": figures.accuracy_by_class(stored.accuracy),
        "Accuracy by site": figures.accuracy_by_site(stored.accuracy),
        "Traffic": figures.traffic(rounds, totals),
        "Nodes in each round": figures.nodes_by_round(worked),
        "Who took part": figures.turns_by_node(by_node),
        "Predicted and metered energy": figures.predicted_against_metered(metered[:MAX_METERED]),
    }
    sections = [Section(heading, plot, wide=False) for heading, plot in plots.items() if plot["data"]]
    headings, rows = view.table()
    return {
        "headlines": list(view.headlines.items()),
        "problems": view.problems,
        "notes": view.notes,
        "nodes": {
            "headings": headings,
            "rows": rows,
            "marks": [["trouble" if node.troubles() else node.state, node.share] for node in view.nodes],
        },
        "sections": [section.as_data() for section in (*_stations(view), *_counts(stored, view), *sections)],
        "tables": list(csv_tables.TABLES),
    }


def _stations(view: Overview) -> list[Section]:
    rows = view.stations()
    cut = f"The first {MAX_TABLE_ROWS} of {len(rows):,}. " if len(rows) > MAX_TABLE_ROWS else ""
    return (
        [Section("Stations", {"data": []}, f"{cut}Those in trouble come first", rows[:MAX_TABLE_ROWS])] if rows else []
    )


def _counts(stored: StoredFleet, view: Overview) -> list[Section]:
    if not (counted := view.facts["counts"]):
        return []
    nodes = [node.name for node in view.nodes if node.name in counted["by_node"]]

    def words(events: Mapping[str, int]) -> str:
        most = sorted((item for item in events.items() if item[1]), key=lambda item: -item[1])
        return formatting.some((f"{formatting.printable(name)} {count:,}" for name, count in most), counts.MAX_LISTED)

    rows = [
        {"Node": formatting.printable(node), "Period": period, "Events": words(counted["by_node"][node][key]) or "none"}
        for node in nodes[: MAX_TABLE_ROWS // 2]
        for period, key in (("Last 24 hours", counts.RECENT), ("In all", counts.TOTAL))
    ]
    over_time = count_plots.over_time(stored, counted, view.timeline)
    note = "As the model judged them. A burst is one event. Double-click a class to see it alone."
    return [
        Section("Events over time", over_time, "By class", counts.table(counted, MAX_TABLE_ROWS), note),
        Section("Events by node", count_plots.by_node(counted, nodes), "By node and class", rows),
    ]


def node(store: Store, name: str, sums: NodeTotals, timeline: Timeline, most: int = MAX_POINTS) -> Sheet:
    """`most` bounds the points in each line, and the rest in proportion."""
    hours, days = figures.coarsened(list(store.newest(Hour, name))[::-1], most)
    asked = [row for row in store.newest(Turn, name, SEARCHED_NODE_TURNS) if not row.record["unasked"]]

    def marks(worked: bool) -> list[tuple[float, str]]:
        rows = _evenly([row for row in asked if bool(row.record["work"]) == worked], most // 6)
        return [(row.at_s, Turn.model_validate(row.record).outcome) for row in rows]

    sleeps = _evenly(list(store.newest(Slept, name)), most // 6)
    slept = [(at_s, f"slept {formatting.span(sleep['duration_s'])}: {sleep['reason']}") for _, at_s, sleep in sleeps]
    figure = figures.node(hours, {"Worked": marks(True), "Sat out": marks(False), "Slept": slept}, timeline)
    chosen = Counter(tuple(config.items()) for row in asked[:most] if (config := row.record["config"])).most_common(1)
    often = "Most often of late" if len(asked) > most else "Most often"
    learning = [
        f"Updates: {sums.updates:,}, for {formatting.energy(sums.learning_j)}.",
        *(f"{often}: {TrainConfig.model_validate(dict(config))}." for config, _ in chosen),
        f"Sat out: {sums.sat_out:,}.",
    ]
    facts = [*(learning if asked or sums.updates or sums.sat_out else ()), f"Slept: {sums.slept_s / HOUR_S:,.1f} h."]
    if sums.inferred:
        facts.append(f"Inference: {sums.inferred:,.0f} samples, for {formatting.energy(sums.inference_j)}.")
    if days:
        facts.append(f"Each point is {formatting.span(days * 24 * HOUR_S)}: the lowest battery, and means of the rest.")
    spells = list(islice(_spells(asked[:most], timeline), min(MAX_SPELLS, most // 10)))
    return Section(name, figure, "What it chose, latest first", spells, " ".join(facts)).as_data()


def _evenly(rows: list[Any], most: int) -> list[Any]:
    return rows[:: -(-len(rows) // most) or 1]


def _spells(turns: Sequence[Row], timeline: Timeline) -> Iterator[dict[str, str]]:
    """Successive turns that ended alike, but for the figures in a reason, share a row."""

    def likeness(row: Row) -> tuple[Any, str]:
        return row.record["config"] or row.record["work"], _without_figures(row.record["reason"])

    for _, group in groupby(turns, likeness):
        alike = list(group)
        turn = Turn.model_validate(alike[0].record)
        yield {
            "Ended": timeline.words(alike[0].at_s, dated=True),
            "Turns": str(len(alike)),
            "Margin": "no limit" if turn.margin_j > 1e12 else f"{turn.margin_j / WH_J:,.3g} Wh",
            "Planned": formatting.energy(sum(row.record["energy_j"] for row in alike)) if turn.work else "",
            "Configuration, or why it sat out": turn.outcome,
        }


@lru_cache(256)
def _without_figures(reason: str) -> str:
    return re.sub(r"\d+", "", reason)
