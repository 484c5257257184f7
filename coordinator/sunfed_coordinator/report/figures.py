"""The report's plots, as plain Plotly figures: dictionaries cost nothing to import or to build."""

import html
from collections.abc import Sequence
from typing import Any

from sunfed.store import Row
from sunfed.units import DAY_S, WH_J

Figure = dict[str, Any]

BLUE, ORANGE, GREEN, GREY, YELLOW = "#0072b2", "#d55e00", "#009e73", "#767676", "rgba(240,200,40,.35)"
MAX_LABELS = 40  # beyond this, configurations show on hover only


def _layout(x_title: str, y_title: str, height_px: int) -> Figure:
    return {
        "height": height_px,
        "margin": {"l": 60, "r": 50, "t": 30, "b": 45},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
        "xaxis": {"title": {"text": x_title}, "zeroline": False},
        "yaxis": {"title": {"text": y_title}, "rangemode": "tozero"},
    }


def accuracy(rounds: Sequence[Row]) -> Figure:
    records = [row.record for row in rounds]
    line = {
        "x": [record.number for record in records],
        "y": [record.accuracy for record in records],
        "text": [f"day {row.at_s / DAY_S:.1f}, {row.record.updates} nodes" for row in rounds],
        "mode": "lines+markers" if len(records) <= MAX_LABELS else "lines",
        "line": {"color": BLUE},
        "hovertemplate": "round %{x}: %{y:.1%}<br>%{text}<extra></extra>",
    }
    layout = _layout("Round", "Test accuracy", 300)
    layout["yaxis"] |= {"tickformat": ".0%", "range": [0, 1.02]}
    return {"data": [line], "layout": layout}


def node(hours: Sequence[Row], turns: Sequence[Row]) -> Figure:
    """One node's battery against its threshold, over its sun, with what it did at each turn."""
    days = [round(row.at_s / DAY_S, 4) for row in hours]

    def series(name: str, field: str, divisor: float, **style: Any) -> Figure:
        values = (getattr(row.record, field) for row in hours)
        rounded = [None if value is None else round(value / divisor, 2) for value in values]
        return {"name": name, "x": days, "y": rounded, "mode": "lines", **style}

    def marks(name: str, rows: list[Row], **marker: Any) -> Figure:
        text = [html.escape(row.record.did or row.record.reason) for row in rows]
        at = {"x": [round(row.at_s / DAY_S, 4) for row in rows], "y": [0.07] * len(rows), "yaxis": "y3"}
        return at | {
            "name": name,
            "text": text,
            "mode": "markers",
            "marker": {"size": 10, **marker},
            "hoverinfo": "text",
        }

    data = [
        series("Sun, W", "solar_w", 1, yaxis="y2", fill="tozeroy", fillcolor=YELLOW, line={"width": 0}),
        series("Battery", "stored_j", WH_J, line={"color": BLUE}),
        series("Threshold", "threshold_j", WH_J, line={"color": ORANGE, "dash": "dot"}),
        marks("Trained", [row for row in turns if row.record.work], color=GREEN),
        marks("Sat out", [row for row in turns if not (row.record.work or row.record.unasked)], color=GREY, symbol="x"),
    ]
    layout = _layout("Day", "Wh", 260)
    layout["yaxis2"] = {"overlaying": "y", "side": "right", "title": {"text": "W"}, "showgrid": False}
    layout["yaxis2"] |= {"rangemode": "tozero", "tickmode": "auto"}
    layout["yaxis3"] = {"overlaying": "y", "range": [0, 1], "visible": False}
    return {"data": data, "layout": layout}
