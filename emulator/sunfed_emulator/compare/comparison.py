"""One comparison, from a request to a folder of results."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sunfed.config.loader import leaves
from sunfed.errors import InputError
from sunfed.storage.blobs import write_atomically
from sunfed_coordinator.report.csv_tables import write_csv
from sunfed_coordinator.report.outputs import PAGE, writing_to
from sunfed_emulator.compare import page, results
from sunfed_emulator.compare.cluster import run_on_ray
from sunfed_emulator.compare.local import run_here
from sunfed_emulator.compare.plan import Request, Run, dry_run, plan
from sunfed_emulator.compare.results import Group, Result, Row
from sunfed_emulator.compare.tally import Status, Tally
from sunfed_emulator.compare.worker import Beat
from sunfed_emulator.run_folder import claim
from sunfed_emulator.summary import caveats

FORMAT_VERSION = 1
MARKER = "comparison.json"
FILES = {
    MARKER: rb'\{\s*"version": \d+,\s*"scenario": ',
    "runs.csv": rb"method,.*,folder,error",
    "means.csv": rb"method,.*seeds,.*reached_target",
    "curves.csv": rb"method,.*figure,by,at,mean,sd",
    "report.html": PAGE,
}
TRACEBACK_NAME = re.compile(r".+-\d+-[0-9a-f]{12}\.txt")  # after the run that failed


class Comparison(NamedTuple):
    folder: Path
    runs: list[Row]  # as in runs.csv
    means: list[Row]  # as in means.csv
    failures: list[str]
    skipped: int  # runs that had finished before
    notes: list[str]
    groups: list[Group]


def compare(
    request: Request,
    folder: Path,
    jobs: int | None = None,
    ray: str | None = None,
    show: Callable[[Status], None] = lambda _: None,
) -> Comparison:
    """Do the runs that `folder` lacks, and write its tables and report. One run's failure does not stop the rest."""
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs {jobs}: it must be 1 or more.")
    runs, store = plan(request), folder.absolute() / "runs"
    pending = [run for run in runs if not results.read_summary(store / run.name)]
    dry_run(pending)
    with _claimed(folder, request):
        tally = Tally(len(pending), show)
        if pending and ray:
            run_on_ray(pending, store, tally, jobs, ray)
        elif pending:
            run_here(pending, store, tally, jobs)
        return _gather(request, runs, folder, tally.failures, len(runs) - len(pending))


@contextmanager
def _claimed(folder: Path, request: Request) -> Iterator[None]:
    with claim(folder, MARKER, FILES):
        text = json.dumps({"version": FORMAT_VERSION, **request._asdict()}, indent=2, default=str)
        with writing_to(folder):
            write_atomically(folder / MARKER, f"{text}\n".encode())
            (folder / "runs").mkdir(exist_ok=True)
        yield


def _gather(
    request: Request, runs: Sequence[Run], folder: Path, failed: Mapping[str, Beat], skipped: int
) -> Comparison:
    summaries = {run.name: results.read_summary(folder / "runs" / run.name) or {} for run in runs}
    finished = [Result(run, folder / "runs" / run.name, summaries[run.name]) for run in runs if summaries[run.name]]
    groups, keys = results.grouped(runs, finished), results.figure_keys(finished)
    failures = _explain(runs, folder, failed)
    rows = [
        {"method": run.scenario.method, **run.swept, "seed": run.scenario.seed}
        | {key: summaries[run.name].get(key) for key in keys if key not in run.swept}
        | {"folder": f"runs/{run.name}", "error": failed[run.name].error if run.name in failed else ""}
        for run in runs
    ]
    means = [results.mean_row(group, keys) for group in groups]
    notes = list(dict.fromkeys(note for result in finished for note in caveats(result.summary)))
    seeds = sorted({run.scenario.seed for run in runs})
    headlines = {
        "Scenario": " ".join([request.scenario, *(f"{key}={value}" for key, value in leaves(request.settings))]),
        "Seeds": f"{seeds[0]} to {seeds[-1]}, with the same weather and data for each method",
        "Runs": f"{len(finished)} of {len(runs)} finished",
    }
    try:
        write_csv(folder / "runs.csv", rows)
        write_csv(folder / "means.csv", means)
        if groups:
            page.write_report(folder, groups, headlines, [*notes, *failures])
        else:  # an earlier comparison's would pass for this one's
            for name in ("report.html", "curves.csv"):
                (folder / name).unlink(missing_ok=True)
    except PermissionError as error:  # a spreadsheet on Windows locks its file
        raise InputError(f"{error.filename}: {error.strerror}. Close it and run again; the runs are kept.") from error
    if not finished and not any(beat.trace for beat in failed.values()):
        raise InputError(failures[0])
    return Comparison(folder, rows, means, failures, skipped, notes, groups)


def _explain(runs: Sequence[Run], folder: Path, failed: Mapping[str, Beat]) -> list[str]:
    """A line for each failure. Its traceback goes to a file."""
    for old in (folder / "failed").glob("*.txt"):
        if TRACEBACK_NAME.fullmatch(old.name):
            old.unlink()
    with suppress(OSError):
        (folder / "failed").rmdir()
    lines = []
    for run in (run for run in runs if run.name in failed):
        beat, path = failed[run.name], folder / "failed" / f"{run.name}.txt"
        line = f"{run.label}, seed {run.scenario.seed} failed: {beat.error}"
        if beat.trace:
            path.parent.mkdir(exist_ok=True)
            path.write_text(beat.trace, encoding="utf-8")
            line += f" ({path})"
        lines.append(line)
    return lines
