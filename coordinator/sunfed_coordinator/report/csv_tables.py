"""A store's history as CSV."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any, TextIO

from sunfed import formatting
from sunfed.protocol.history import Hour, Inferred, Round, Slept, Totals, Turn
from sunfed.protocol.messages import COORDINATOR
from sunfed.protocol.model_card import TrainConfig
from sunfed.records import Keyed
from sunfed.storage.store import Store
from sunfed_coordinator.report.overview import sums_by_node, timeline_of
from sunfed_coordinator.state.node_reports import NodeTotals

Rows = Iterator[dict[str, Any]]


def _dater(store: Store) -> Callable[[float], dict[str, Any]]:
    timeline = timeline_of(store)
    column = "day" if timeline.to_wall_s is None else "time"
    return lambda at_s: {column: timeline.stamp(at_s)}


def _rounds(store: Store) -> Rows:
    when = _dater(store)
    totals = (row.record for row in store.history(Totals))
    for (_, at_s, r), total in zip_longest(store.history(Round), totals):
        scores = {"validation": r.score and r.score.validation, "nodes_test": r.score and r.score.test}
        counts = {"adopted": r.adopted, "offers": r.offers, "invited": r.invited, "updates": r.updates}
        spent = dict(total) if total else dict.fromkeys(Totals.model_fields)
        head = {"round": r.number, **when(at_s), "work": r.work, "accuracy": r.accuracy}
        yield head | scores | counts | spent | {"note": r.note}


def _turns(store: Store) -> Rows:
    when, no_config = _dater(store), dict.fromkeys(TrainConfig.model_fields)
    for node, at_s, turn in store.history(Turn):
        fields = dict(vars(turn))
        config, reason = fields.pop("config"), fields.pop("reason")
        yield {"node": node, **when(at_s), **fields, **(vars(config) if config else no_config), "reason": reason}


def _of_nodes(kind: type[Keyed]) -> Callable[[Store], Rows]:
    def rows(store: Store) -> Rows:
        when = _dater(store)
        return ({"node": node, **when(at_s), **vars(record)} for node, at_s, record in store.history(kind))

    return rows


def _nodes(store: Store, by_node: Mapping[str, NodeTotals] | None = None) -> Rows:
    for node, sums in sorted((by_node or sums_by_node(store)).items()):
        yield {"node": node, "learning_j": sums.learning_j, **sums.model_dump(exclude={"turns_j", "updates_j"})}


def _classes(store: Store) -> Rows:
    for name, (test, validation) in by_class(store).items():
        yield {"class": name, "accuracy": test, "validation": validation}


def by_class(store: Store) -> dict[str, tuple[float | None, float | None]]:
    """The adopted model's accuracy for each class, on the coordinator's test data and on validation data."""
    state = store.load(COORDINATOR, "state").get("state", {})
    test = (state.get("evaluated") or {}).get("by_class", {})
    validation = (((state.get("progress") or {}).get("adopted") or {}).get("score") or {}).get("by_class", {})
    return {name: (test.get(name), validation.get(name)) for name in sorted({*test, *validation})}


TABLES: dict[str, Callable[[Store], Rows]] = {
    "rounds.csv": _rounds,
    "nodes.csv": _nodes,
    "classes.csv": _classes,
    "turns.csv": _turns,
    "hours.csv": _of_nodes(Hour),
    "sleeps.csv": _of_nodes(Slept),
    "inference.csv": _of_nodes(Inferred),
}


def write_tables(store: Store, folder: Path, by_node: Mapping[str, NodeTotals]) -> None:
    """`by_node` is `sums_by_node`, which takes long enough to be shared with the page."""
    for name, rows in TABLES.items():
        write_csv(folder / name, _nodes(store, by_node) if rows is _nodes else rows(store))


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
