"""The page of an energy-only run or a sizing: one file that asks for nothing from outside."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2


class Section(NamedTuple):
    heading: str
    figure: dict[str, Any]  # a Plotly figure
    caption: str
    rows: Sequence[Mapping[str, str]]


def write_page(
    path: Path, title: str, headlines: Mapping[str, str], notes: Sequence[str], sections: Sequence[Section]
) -> None:
    template = (files(__package__) / "energy_page.html").read_text(encoding="utf-8")
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template)
    text = page.render(title=title, headlines=headlines, notes=notes, sections=sections, plotly=plotly)
    path.write_text(text, encoding="utf-8")
