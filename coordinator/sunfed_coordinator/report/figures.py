"""The page's plots, as plain Plotly figures: dictionaries cost nothing to import or to build."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from sunfed.formatting import energy_unit, printable
from sunfed.service.status import Timeline
from sunfed.storage.store import Row
from sunfed.units import DAY_S, WH_J
from sunfed_coordinator.report import accuracy
from sunfed_coordinator.state.node_reports import NodeTotals

Figure = dict[str, Any]

BLUE, ORANGE, GREEN, GREY, PURPLE = "#0072b2", "#d55e00", "#009e73", "#767676", "#a4508b"
AMBER, SKY, BLACK = "#e69f00", "#56b4e9", "#000000"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, AMBER, SKY, BLACK, GREY)
YELLOW, PALE, PALE_ORANGE = "rgba(240,190,30,.4)", "#c9ced6", "rgba(213,94,0,.15)"
MAX_LABELS = 30
MAX_LABEL_CHARS = 18


def label(text: str) -> str:
    """Plotly reads a subset of HTML in every string, links included."""
    return html.escape(printable(text), quote=False)


def short_label(text: str) -> str:
    return label(text if len(text) <= MAX_LABEL_CHARS else f"{text[: MAX_LABEL_CHARS - 1]}…")


def plot(data: Iterable[Figure], x_title: str, y_title: str, height_px: int = 260, **y_options: Any) -> Figure:
    """The layout that every plot starts from. Traces without a value are left out."""
    traces = [trace for trace in data if any(value is not None for value in trace["y"])]
    layout = {
        "height": height_px,
        "margin": {"l": 56, "r": 12, "t": 30, "b": 44},  # automatic margins would have each plot drawn twice
        "showlegend": any("name" in trace for trace in traces),
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "xaxis": {"title": {"text": x_title, "standoff": 6}, "zeroline": False},
        "yaxis": y_axis(y_title, **y_options),
    }
    return {"data": traces, "layout": layout}


def y_axis(title: str, **options: Any) -> Figure:
    return {"title": {"text": title, "standoff": 6}, "rangemode": "tozero", **options}


def _line(name: str, x: Sequence[Any], y: Sequence[float | None], color: str, **line: Any) -> Figure:
    mode = "lines+markers" if len(x) <= MAX_LABELS else "lines"
    return {"name": name, "x": x, "y": y, "mode": mode, "marker": {"size": 5}, "line": {"color": color, **line}}


def _short(value: float | None, divisor: float = 1.0) -> float | None:
    return None if value is None else float(f"{value / divisor:.4g}")


def _accuracy(rounds: Sequence[Row], x: Sequence[Any], x_title: str) -> Figure:
    records = [row.record for row in rounds]
    scores = [record["score"] or {} for record in records]
    tests = [
        score.get("test") if record["accuracy"] is None else record["accuracy"]
        for record, score in zip(records, scores, strict=True)
    ]
    lows, highs = ([_short((score.get("interval") or (None, None))[end]) for score in scores] for end in (0, 1))
    edge = {"x": x, "mode": "lines", "line": {"width": 0}, "showlegend": False, "hoverinfo": "skip"}
    data = [
        edge | {"y": lows},
        edge | {"y": highs, "fill": "tonexty", "fillcolor": PALE_ORANGE},
        _line("Test", x, [_short(test) for test in tests], BLUE),
        _line("Validation", x, [_short(score.get("validation")) for score in scores], ORANGE, dash="dot"),
    ]
    return plot(data, x_title, "Accuracy", tickformat=".0%", hoverformat=".1%", range=[0, 1.02])


def _numbers(rounds: Sequence[Row]) -> list[int]:
    return [row.record["number"] for row in rounds]


def accuracy_by_round(rounds: Sequence[Row]) -> Figure:
    return _accuracy(rounds, _numbers(rounds), "Round")


def accuracy_by_energy(rounds: Sequence[Row], totals: Sequence[Row]) -> Figure:
    spent_j = [row.record["learning_energy_j"] for row in totals]
    unit, unit_j = energy_unit(max(spent_j, default=0))
    return _accuracy(rounds, [round(energy_j / unit_j, 4) for energy_j in spent_j], f"Learning energy, {unit}")


def name_axis(figure: Figure, names: Sequence[str]) -> Figure:
    """Positions stand in for names, which Plotly might otherwise read as numbers or dates."""
    ticks = [short_label(name) for name in names]
    axis = {"tickvals": list(range(len(names))), "ticktext": ticks} if len(names) <= MAX_LABELS else {}
    figure["layout"]["xaxis"] |= axis | {"showgrid": False, "automargin": True}
    for trace in figure["data"]:
        trace |= {"x0": 0, "dx": 1, "hovertext": [label(name) for name in names], "hoverinfo": "text+y+name"}
    return figure


def bars(name: str, y: Sequence[float | None], color: str) -> Figure:
    return {"name": name, "type": "bar", "y": y, "marker": {"color": color}}


def accuracy_by_class(measured: accuracy.Accuracy) -> Figure:
    return _accuracy_bars(measured.by_class, measured.test_by_class, "Class", "classes")


def accuracy_by_site(measured: accuracy.Accuracy) -> Figure:
    unmeasured = dict.fromkeys(measured.unmeasured_sites, accuracy.Figure())
    return _accuracy_bars({**measured.by_site, **unmeasured}, {}, "Site", "sites")


def _accuracy_bars(
    validation: Mapping[str, accuracy.Figure], test: Mapping[str, float], title: str, plural: str
) -> Figure:
    """What is unmeasured keeps its place on the axis, without a bar."""
    figures = {name: validation.get(name, accuracy.Figure()) for name in sorted({*validation, *test})}
    names = list(figures)
    if len(names) > MAX_LABELS:
        names.sort(key=lambda name: min(test.get(name, math.inf), _or_last(figures[name].value)))
        names, title = names[:MAX_LABELS], f"The weakest {MAX_LABELS} of {len(names):,} {plural}"
    shown = [figures[name] for name in names]
    above = [_distance(it.high, it.value) for it in shown]
    below = [_distance(it.value, it.low) for it in shown]
    whiskers = {"array": above, "arrayminus": below, "color": BLACK, "thickness": 1, "width": 2}
    data = [
        bars("Test", [_short(test.get(name)) for name in names], BLUE),
        bars("Validation", [_short(it.value) for it in shown], ORANGE) | {"error_y": whiskers},
    ]
    figure = name_axis(plot(data, title, "Accuracy", tickformat=".0%", range=[0, 1.02]), names)
    figure["layout"]["xaxis"]["range"] = [-0.5, len(names) - 0.5]
    return figure


def _or_last(value: float | None) -> float:
    return math.inf if value is None else value


def _distance(upper: float | None, lower: float | None) -> float | None:
    return None if upper is None or lower is None else _short(upper - lower)


def nodes_by_round(rounds: Sequence[Row]) -> Figure:
    def count(name: str, key: str, color: str, **line: Any) -> Figure:
        return _line(name, _numbers(rounds), [row.record[key] for row in rounds], color, shape="hvh", **line)

    data = [count("Offered", "offers", PALE, width=6), count("Invited", "invited", GREY, dash="dot")]
    return plot([*data, count("Sent an update", "updates", GREEN)], "Round", "Nodes")


def turns_by_node(sums: Mapping[str, NodeTotals]) -> Figure:
    names, many = list(sums), len(sums) > MAX_LABELS
    if many:
        names.sort(key=lambda name: -sums[name].updates)
    data = [
        bars("Updates", [sums[name].updates for name in names], GREEN),
        bars("Sat out", [sums[name].sat_out for name in names], PALE),
    ]
    if many:  # one shape draws much faster than a thousand
        data = [trace | {"type": "scatter", "stackgroup": "turns", "line": {"width": 0}} for trace in data]
    figure = plot(data, "Nodes, the most active first" if many else "Node", "Turns")
    figure["layout"]["barmode"] = "stack"
    return name_axis(figure, names)


def traffic(rounds: Sequence[Row], totals: Sequence[Row]) -> Figure:
    def total(name: str, key: str, color: str) -> Figure:
        return _line(name, _numbers(rounds), [_short(row.record[key], 1e6) for row in totals], color)

    return plot([total("From nodes", "bytes_up", BLUE), total("To nodes", "bytes_down", ORANGE)], "Round", "MB")


def predicted_against_metered(turns: Sequence[Row]) -> Figure:
    planned, metered = ([_short(row.record[key]) for row in turns] for key in ("planned_j", "metered_j"))
    ends = [0, max(filter(None, planned + metered), default=1)] if turns else []
    points = {"name": "A job", "x": planned, "y": metered, "mode": "markers", "marker": {"color": BLUE, "opacity": 0.6}}
    points["hovertext"] = [label(row.owner) for row in turns]
    equal = _line("As predicted", ends, ends, GREY, dash="dot") | {"mode": "lines"}
    return plot([equal, points], "Predicted, J", "Metered, J")


def node(hours: Sequence[Row], marks: Mapping[str, Sequence[tuple[float, str]]], timeline: Timeline) -> Figure:
    """One node's battery against its reserve, over its sun and load. `marks` are times and words, by kind."""

    def place(at_s: float) -> float | str:
        return round(at_s / DAY_S, 3) if timeline.to_wall_s is None else timeline.local(at_s).isoformat(" ")[:19]

    x = [place(row.at_s) for row in hours]

    def series(name: str, key: str, divisor: float, color: str, **line: Any) -> Figure:
        return _line(name, x, [_short(row.record[key], divisor) for row in hours], color, **line)

    data = [
        series("Sun", "solar_w", 1, YELLOW, width=0) | {"yaxis": "y3", "fill": "tozeroy", "fillcolor": YELLOW},
        series("Load", "load_w", 1, GREY, width=1) | {"yaxis": "y3"},
        series("Battery", "stored_j", WH_J, BLUE),
        series("Reserve", "threshold_j", WH_J, ORANGE, dash="dot", width=1.5),
    ]
    styles = {"Worked": (GREEN, "circle"), "Sat out": (GREY, "x-thin-open"), "Slept": (PURPLE, "square")}
    for height, (name, (color, symbol)) in enumerate(styles.items()):
        trace = {"name": name, "x": [place(at_s) for at_s, _ in marks[name]], "y": [-height] * len(marks[name])}
        trace |= {"hovertext": [label(text) for _, text in marks[name]], "hoverinfo": "text", "yaxis": "y2"}
        data.append(trace | {"mode": "markers", "marker": {"size": 7, "color": color, "symbol": symbol}})
    figure = plot(data, "Day" if timeline.to_wall_s is None else "", "Wh", 330, domain=[0.46, 1])
    layout = figure["layout"]
    has_power = any("yaxis" not in trace or trace["yaxis"] == "y3" for trace in figure["data"])
    layout["yaxis2"] = {"domain": [0.3, 0.44], "range": [-2.7, 0.7], "visible": False, "fixedrange": True}
    layout["yaxis3"] = layout["yaxis"] | {"domain": [0, 0.28], "title": {"text": "W", "standoff": 6}}
    if has_power:
        layout["xaxis"] |= {"anchor": "free", "position": 0}
    else:  # on mains there are only the marks
        layout["height"], layout["yaxis2"]["domain"], layout["xaxis"]["anchor"] = 130, [0, 1], "y2"
        layout["yaxis"]["visible"] = False
    return figure


def coarsened(hours: Sequence[Row], most: int) -> tuple[Sequence[Row], int]:
    """Return at most about `most` rows, and the days in each: the lowest battery, and the mean of the rest."""
    if len(hours) <= most:
        return hours, 0
    days = math.ceil((hours[-1].at_s - hours[0].at_s) / DAY_S / most) or 1
    merged = []
    for _, group in groupby(hours, lambda row: row.at_s // (days * DAY_S)):
        rows, record = list(group), {}
        records = [row.record for row in rows]
        for key in ("stored_j", "threshold_j", "solar_w", "load_w"):
            values = [value for hour in records if (value := hour[key]) is not None]
            record[key] = (min(values) if key == "stored_j" else sum(values) / len(values)) if values else None
        merged.append(rows[len(rows) // 2]._replace(record=record))
    return merged, days
