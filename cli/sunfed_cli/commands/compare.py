"""`sunfed compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sunfed import extras
from sunfed.formatting import span
from sunfed_cli.options import Overrides

if TYPE_CHECKING:
    from rich.console import Console

    from sunfed_emulator.compare.comparison import Comparison

MAX_FAILURES_SHOWN = 10


def command(
    scenario: Annotated[str, typer.Argument(help="A TOML file or a bundled name, as for `sunfed emulate`.")],
    methods: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Presets, or your own as my_module:name.  [default: the scenario's]"),
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="How many seeds. `--set seed=100` gives the first.")] = 3,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Try each value; repeat it to try every combination.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Its finished runs are not done again.  [default: runs/SCENARIO-compare]")
    ] = None,
    overrides: Overrides = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="The most runs at once.  [default: what cores and memory allow]")
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
) -> None:
    """Run methods, seeds and swept settings on the same weather and data, and compare them."""
    extras.require("emulator")
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    from sunfed.config.loader import parse_overrides
    from sunfed_emulator.compare.comparison import compare
    from sunfed_emulator.compare.plan import Request, parse_sweeps, split_values
    from sunfed_emulator.compare.tally import Status

    names = [name for listed in methods or () for name in split_values(listed)]
    request = Request(scenario, names, seeds, parse_overrides(overrides or ()), parse_sweeps(sweep or ()))
    folder = out or Path("runs", f"{Path(scenario).stem}-compare")
    console, shown_tenths = Console(stderr=True), -1
    with Progress(
        BarColumn(), "{task.description}", console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Checking the settings", total=1.0)

        def show(status: Status) -> None:
            nonlocal shown_tenths
            left = "timing the first" if status.remaining_s is None else f"about {span(status.remaining_s)} left"
            text = f"{status.ended} of {status.runs} runs, {status.at_once} at once, {left}"
            bar.update(task, completed=status.share, description=text)
            tenths = 10 * status.ended // status.runs
            if not console.is_terminal and status.remaining_s is not None and tenths > shown_tenths:
                console.print(text, highlight=False)
                shown_tenths = tenths

        try:
            comparison = compare(request, folder, jobs, ray, show)
        except KeyboardInterrupt:
            console.print("Stopped. The same command goes on from here.")
            raise
    _print_results(comparison)
    if comparison.failures:
        raise typer.Exit(1)


def _print_table(console: "Console", rows: list[dict[str, str]]) -> None:
    """Headings wrap to the width of their figures, and no figure is ever cut short."""
    from rich.table import Table

    def widths() -> list[int]:
        return [max(map(len, title.split() + [x for row in rows for x in row[title].split("\n")])) for title in rows[0]]

    if console.is_terminal and sum(width + 2 for width in widths()) > console.width:
        rows = [{title: text.replace(" ± ", "\n±").replace(" (", "\n(") for title, text in row.items()} for row in rows]
    means = Table(box=None, pad_edge=False)
    for title, width in zip(rows[0], widths(), strict=True):
        means.add_column(title, width=width, justify="left" if title == "Method" else "right")
    for row in rows:
        means.add_row(*row.values())
    console.width = max(console.width, sum(width + 2 for width in widths()))
    console.print(means, "")


def _print_results(comparison: "Comparison") -> None:
    from rich.console import Console

    from sunfed_emulator.compare.results import table

    console = Console(markup=False, highlight=False, emoji=False)
    if comparison.groups:
        _print_table(console, table(comparison.groups))
        console.print(*comparison.notes, sep="\n", soft_wrap=True)
        if comparison.skipped:
            console.print(f"{comparison.skipped} of {len(comparison.runs)} runs had finished before.", soft_wrap=True)
        console.print(f"Report: {comparison.folder / 'report.html'}", soft_wrap=True)
    for failure in comparison.failures[:MAX_FAILURES_SHOWN]:
        typer.echo(f"sunfed: {failure}", err=True)
    if len(comparison.failures) > MAX_FAILURES_SHOWN:
        typer.echo(f"sunfed: all {len(comparison.failures)} failures are in {comparison.folder / 'runs.csv'}", err=True)
