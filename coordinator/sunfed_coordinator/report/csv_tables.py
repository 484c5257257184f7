"""A store's history as CSV."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, TextIO

from sunfed import formatting
from sunfed.protocol.history import Hour, Inferred, Round, Score, Slept, Totals, Turn
from sunfed.protocol.model_card import TrainConfig
from sunfed.records import Keyed
from sunfed_coordinator.report import counts
from sunfed_coordinator.report.accuracy import Figure
from sunfed_coordinator.report.stored_fleet import StoredFleet
from sunfed_coordinator.state.node_reports import NodeTotals

Rows = Iterator[dict[str, Any]]

_NO_SCORE = Score(validation=None, test=None, by_class={})


def _dater(fleet: StoredFleet) -> Callable[[float], dict[str, Any]]:
    timeline = fleet.timeline
    column = "day" if timeline.to_wall_s is None else "time"
    return lambda at_s: {column: timeline.stamp(at_s)}


def _rounds(fleet: StoredFleet) -> Rows:
    when = _dater(fleet)
    totals = (row.record for row in fleet.store.history(Totals))
    for (_, at_s, round_), total in zip_longest(fleet.store.history(Round), totals):
        score = round_.score or _NO_SCORE
        low, high = score.interval or (None, None)
        yield {
            "round": round_.number,
            **when(at_s),
            "work": round_.work,
            "accuracy": round_.accuracy,
            "validation": score.validation,
            "nodes_test": score.test,
            "adopted": round_.adopted,
            "offers": round_.offers,
            "invited": round_.invited,
            "updates": round_.updates,
            **(vars(total) if total else dict.fromkeys(Totals.model_fields)),
            "note": round_.note,
            "validation_low": low,
            "validation_high": high,
            "validation_samples": score.samples if score.interval else None,
        }


def _turns(fleet: StoredFleet) -> Rows:
    when, no_config = _dater(fleet), dict.fromkeys(TrainConfig.model_fields)
    for node, at_s, turn in fleet.store.history(Turn):
        fields = dict(vars(turn))
        config, reason = fields.pop("config"), fields.pop("reason")
        yield {"node": node, **when(at_s), **fields, **(vars(config) if config else no_config), "reason": reason}


def _of_nodes(kind: type[Keyed]) -> Callable[[StoredFleet], Rows]:
    def rows(fleet: StoredFleet) -> Rows:
        when = _dater(fleet)
        return ({"node": node, **when(at_s), **vars(record)} for node, at_s, record in fleet.store.history(kind))

    return rows


def _nodes(fleet: StoredFleet) -> Rows:
    measured = fleet.accuracy
    for node in sorted({*fleet.totals_by_node, *measured.by_site, *measured.unmeasured_sites, *fleet.faults}):
        totals = fleet.totals_by_node.get(node, NodeTotals())
        yield {
            "node": node,
            "learning_j": totals.learning_j,
            **totals.model_dump(exclude={"turns_j", "updates_j"}),
            **measured.by_site.get(node, Figure()).flat("validation"),
            "fault": fleet.faults.get(node, ""),
            "left_out": node in fleet.faults and fleet.roster.is_left_out(node),
        }


def _classes(fleet: StoredFleet) -> Rows:
    measured = fleet.accuracy
    gaps = dict.fromkeys(measured.unmeasured_classes, "unmeasured") | dict.fromkeys(
        measured.unlearnt_classes, "unlearnt"
    )
    for name in sorted({*measured.test_by_class, *measured.by_class}):
        yield {
            "class": name,
            "accuracy": measured.test_by_class.get(name),
            **measured.by_class.get(name, Figure()).flat("validation"),
            "note": gaps.get(name, ""),
        }


TABLES: dict[str, Callable[[StoredFleet], Rows]] = {
    "rounds.csv": _rounds,
    "nodes.csv": _nodes,
    "classes.csv": _classes,
    "turns.csv": _turns,
    "hours.csv": _of_nodes(Hour),
    "sleeps.csv": _of_nodes(Slept),
    "inference.csv": _of_nodes(Inferred),
    "counts.csv": counts.csv_rows,
}


def write_tables(fleet: StoredFleet, folder: Path) -> None:
    for name, rows in TABLES.items():
        write_csv(folder / name, rows(fleet))


def write_csv(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        write_rows(file, rows)


def write_rows(file: TextIO, rows: Iterable[dict[str, Any]]) -> None:
    writer = csv.writer(file)
    for index, row in enumerate(rows):
        if not index:
            writer.writerow(map(_cell, row))
        writer.writerow(map(_cell, row.values()))


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.8g}"
    return formatting.cell(value) if isinstance(value, str) else value
