"""A comparison's report.html and curves.csv."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sunfed_coordinator.report.csv_tables import write_csv
from sunfed_coordinator.report.figures import PALETTE, Figure, label, plot
from sunfed_coordinator.report.page import write_sections
from sunfed_coordinator.report.page_data import Section
from sunfed_emulator.compare.results import Curve, Group, Outcome, curve, outcomes, read_rounds, table

DASHES = ("solid", "dash", "dot", "dashdot")
MAX_BANDS = 8  # more would hide the lines
_TITLES = {
    "round": "Round",
    "day": "Day",
    "accuracy": "Test accuracy",
    "learning_energy_j": "Learning energy so far, J",
    "updates": "Nodes that took part",
    "bytes": "Bytes so far",
}
_CURVES = {
    "Accuracy by round": ("round", "accuracy"),
    "Accuracy by day": ("day", "accuracy"),
    "Accuracy by joule": ("learning_energy_j", "accuracy"),
    "Nodes by round": ("round", "updates"),
    "Energy by round": ("round", "learning_energy_j"),
    "Traffic by round": ("round", "bytes"),
}


def write_report(folder: Path, groups: Sequence[Group], headlines: Mapping[str, str], notes: Sequence[str]) -> None:
    histories = {group.label: [read_rounds(result.folder) for result in group.results] for group in groups}
    curves = {
        heading: {name: line for name, rounds in histories.items() if (line := curve(rounds, x, y))}
        for heading, (x, y) in _CURVES.items()
    }
    write_csv(folder / "curves.csv", _curve_rows(groups, curves))
    first, *others = (
        Section(heading, figure) for outcome in outcomes(groups) for heading, figure in _plots(groups, outcome)
    )
    sections = [first._replace(caption="Means and standard deviations over seeds", rows=table(groups))]
    sections += [Section(name, _lines(lines, *_CURVES[name])) for name, lines in curves.items() if lines]
    write_sections(folder / "report.html", "sunfed comparison", headlines, notes, [*sections, *others])


def _curve_rows(groups: Sequence[Group], curves: Mapping[str, Mapping[str, Curve]]) -> Iterator[dict[str, Any]]:
    for heading, (x, y) in _CURVES.items():
        for group in (group for group in groups if group.label in curves[heading]):
            named = {"method": group.method, **group.swept, "figure": y, "by": x}
            for at, mean, spread in zip(*(column.tolist() for column in curves[heading][group.label]), strict=True):
                yield named | {"at": at, "mean": mean, "sd": spread}


def _plots(groups: Sequence[Group], outcome: Outcome) -> Iterator[tuple[str, Figure]]:
    """The outcome against each swept setting, with a line for each choice of the rest; or a bar for each method."""
    if not groups[0].swept:
        bars = _points(groups, outcome, [group.method for group in groups])
        colours = [_style(index)["color"] for index in range(len(groups))]
        yield outcome.title, _figure([bars | {"type": "bar", "marker": {"color": colours}}], "", outcome.title)
    for key in groups[0].swept:
        lines: dict[str, list[Group]] = {}
        numeric = all(type(group.swept[key]) in (int, float) for group in groups)
        for group in sorted(groups, key=lambda group: group.swept[key] if numeric else 0):
            rest = (f"{other}={value}" for other, value in group.swept.items() if other != key)
            lines.setdefault(", ".join([group.method, *rest]), []).append(group)
        data = [
            _points(line, outcome, [g.swept[key] if numeric else label(str(g.swept[key])) for g in line])
            | {"name": label(name), "mode": "lines+markers" if numeric else "markers", "line": _style(index)}
            for index, (name, line) in enumerate(lines.items())
        ]
        figure = _figure(data, key, outcome.title)
        figure["layout"]["xaxis"]["type"] = "linear" if numeric else "category"
        yield f"{outcome.title}, by {key}", figure


def _points(groups: Sequence[Group], outcome: Outcome, x: list[Any]) -> Figure:
    def scaled(values: Iterator[float | None]) -> list[float | None]:
        return [None if value is None else value * outcome.factor for value in values]

    spreads = scaled(group.spread(outcome.key) for group in groups)
    return {"x": x, "y": scaled(group.mean(outcome.key) for group in groups), "error_y": {"array": spreads}}


def _lines(curves: Mapping[str, Curve], x: str, y: str) -> Figure:
    data = []
    for index, (name, (at, mean, spread)) in enumerate(curves.items()):
        shared = {"x": _short(at), "mode": "lines", "legendgroup": str(index)}
        if len(curves) <= MAX_BANDS:
            edge = shared | {"line": {"width": 0}, "showlegend": False, "hoverinfo": "skip"}
            data.append(edge | {"y": _short(mean - spread)})
            data.append(edge | {"y": _short(mean + spread), "fill": "tonexty", "fillcolor": PALETTE[index] + "22"})
        data.append(shared | {"y": _short(mean), "name": label(name), "line": _style(index)})
    figure = _figure(data, _TITLES[x], _TITLES[y])
    if y == "accuracy":
        figure["layout"]["yaxis"] |= {"tickformat": ".0%", "range": [0, 1.02]}
    if x == "learning_energy_j":  # methods differ by orders of magnitude
        figure["layout"]["xaxis"]["type"] = "log"
    return figure


def _figure(data: list[Figure], x_title: str, y_title: str) -> Figure:
    figure = plot(data, x_title, y_title, 340, automargin=True)
    figure["layout"]["legend"] = {"traceorder": "normal"}  # beside the plot, since a sweep has many long names
    figure["layout"]["xaxis"]["automargin"] = True
    return figure


def _style(index: int) -> Figure:
    return {"color": PALETTE[index % len(PALETTE)], "dash": DASHES[index // len(PALETTE) % len(DASHES)]}


def _short(values: Any) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
