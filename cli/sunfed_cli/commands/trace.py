"""`sunfed trace`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sunfed_cli.options import Json, Overrides


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A weather file, or a logger's CSV or JSON export.")],
    as_json: Json = False,
    overrides: Overrides = None,
) -> None:
    """Say what a solar file holds, and where it has gaps."""
    import json

    from sunfed.config.loader import parse_overrides, validate
    from sunfed_emulator.solar.settings import TraceSettings
    from sunfed_emulator.solar.trace import describe, read_trace

    settings = validate(TraceSettings, {}, file, parse_overrides(overrides or ()))
    facts = describe(read_trace(file, settings.solar))
    print(json.dumps(facts, indent=2) if as_json else _as_text(facts))


def _as_text(facts: dict[str, Any]) -> str:
    def amount(value: float) -> str:
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"

    unit, months, offset_h = facts["unit"], facts["daily_mean_by_month"], facts["utc_offset_h"]
    rows = [
        ("Format", facts["format"]),
        ("Column", repr(facts["column"])),
        ("Rows", f"{facts['rows']:,}, of which {facts['missing']:,} have no value"),
        ("Step", f"{facts['step_minutes']:g} min, stamped at the {facts['stamp']}"),
        ("Local time", "as in the file" if offset_h is None else f"UTC{offset_h:+g}"),
        ("Total", f"{amount(facts['total'])} {unit}"),
        ("Whole days", f"{facts['days']:,} from {facts['first_day']}" if facts["days"] else "none"),
    ]
    if facts["days"]:
        rows.append(("Mean day", f"{amount(facts['daily_mean'])} {unit}"))
    if len(months) > 1:
        dullest = min(months, key=months.get)
        rows.append(("Dullest month", f"{dullest}, with {amount(months[dullest])} {unit} a day"))
    rows.append(("Gaps", f"{facts['gap_count']}, {facts['gap_hours']:g} h of daylight" if facts["gaps"] else "none"))
    rows += [("", f"{begin} to {end}") for begin, end in facts["gaps"]]
    if facts["gap_count"] > len(facts["gaps"]):
        rows.append(("", f"and {facts['gap_count'] - len(facts['gaps'])} more"))
    rows += [("Note", note) for note in facts["notes"]]
    return "\n".join(f"{label:<15}{text}" for label, text in rows)
