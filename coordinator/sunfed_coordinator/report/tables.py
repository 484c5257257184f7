"""A run's history as CSV."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sunfed.history import Hour, Round, Turn
from sunfed.jobs import Config
from sunfed.records import Record
from sunfed.store import Store
from sunfed.units import DAY_S


def write_tables(store: Store, folder: Path, totals: Sequence[Record]) -> None:
    """`totals` adds columns to rounds.csv, one record for each round."""
    rounds = (
        {"round": r.number, "day": at_s / DAY_S, "work": r.work, "accuracy": r.accuracy}
        | {"validation": r.score and r.score.validation, "adopted": r.adopted, "offers": r.offers, "invited": r.invited}
        | {"updates": r.updates, **dict(extra), "note": r.note}
        for (_, at_s, r), extra in zip(store.history(Round), totals, strict=True)
    )
    no_config = dict.fromkeys(Config.model_fields)
    turns = (
        {"node": node, "day": at_s / DAY_S, "round": turn.round, "margin_j": turn.margin_j, "energy_j": turn.energy_j}
        | {"work": turn.work, "samples": turn.samples, **dict(turn.config or no_config), "reason": turn.reason}
        for node, at_s, turn in store.history(Turn)
    )
    hours = ({"node": node, "day": at_s / DAY_S, **dict(hour)} for node, at_s, hour in store.history(Hour))
    for name, rows in {"rounds": rounds, "turns": turns, "hours": hours}.items():
        write_csv(folder / f"{name}.csv", rows)


def write_csv(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for index, row in enumerate(rows):
            if not index:
                writer.writerow(row)
            writer.writerow(map(_cell, row.values()))


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.8g}"
    # A spreadsheet would run text that starts like a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
