"""Reads a node's disclosures, and puts them into lines."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

from sunfed.errors import InputError
from sunfed.formatting import columns
from sunfed.service.status import Timeline
from sunfed.storage.store import FILE_NAME, Store
from sunfed_agent.node.disclosures import KEY, Disclosed, Disclosure
from sunfed_cli import status_view

VERSION = 1  # of the JSON


def read(config: Path | None, last: int) -> dict[str, Any]:
    config = config or status_view.INSTALLED[-1] / status_view.AGENT_CONFIG
    if not config.exists():
        raise InputError(f"There is no {config}. Run this on a node, or give an agent's file with --config.")
    folder, name, _ = status_view.locate(config)
    if not name:
        raise InputError(f"{config} names no node. Give an agent's file, since each node keeps its own list.")
    rows, disclosed = [], Disclosed()
    if (folder / FILE_NAME).exists():
        with closing(Store(folder, read_only=True)) as store:
            timeline = Timeline.of(store) or Timeline(time.time(), 0.0)
            disclosed = Disclosed.model_validate(store.load(name, KEY).get(KEY, {}))
            rows = [
                {"time": timeline.stamp(row.at_s)} | row.record for row in store.newest(Disclosure, most=last or -1)
            ]
    totals = disclosed.model_dump()["totals"]
    return {"version": VERSION, "node": name, "disclosures": rows[::-1], "totals": totals}


def lines(found: dict[str, Any]) -> list[str]:
    if not found["totals"]:
        return [f"{found['node']} has no record of sending anything that is derived from its data."]
    rows = [
        [
            row["time"],
            row["kind"],
            f"{'about ' if row['epsilon'] else ''}{row['samples']:,}",
            f"{row['size_bytes']:,}",
            "" if row["round"] is None else str(row["round"]),
            f"ε = {row['epsilon']:g}" if row["epsilon"] else "none",
        ]
        for row in found["disclosures"]
    ]
    totals = [[kind, f"{it['times']:,}", f"{it['size_bytes']:,}"] for kind, it in sorted(found["totals"].items())]
    return [
        *columns([["When", "What", "Samples", "Bytes", "Round", "Guarantee"], *rows]),
        "",
        *columns([["In all", "Times", "Bytes"], *totals]),
    ]
