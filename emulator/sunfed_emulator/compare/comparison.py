"""One comparison, from a request to a folder of results."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import filelock

from sunfed.errors import InputError
from sunfed_coordinator.report.csv_tables import write_csv
from sunfed_emulator.compare import page, results
from sunfed_emulator.compare.cluster import run_on_ray
from sunfed_emulator.compare.local import run_here
from sunfed_emulator.compare.plan import Request, Run, plan, rehearse
from sunfed_emulator.compare.results import Group, Result, Row
from sunfed_emulator.compare.tally import Status, Tally
from sunfed_emulator.compare.worker import Beat
from sunfed_emulator.summary import caveats

FORMAT_VERSION = 1
MARKER, LOCK = "comparison.json", ".lock"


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
    rehearse(pending)
    with _claimed(folder, request):
        tally = Tally(len(pending), show)
        if pending and ray:
            run_on_ray(pending, store, tally, jobs, ray)
        elif pending:
            run_here(pending, store, tally, jobs)
        return _gather(request, runs, folder, tally.failures, len(runs) - len(pending))


@contextmanager
def _claimed(folder: Path, request: Request) -> Iterator[None]:
    lock = filelock.FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / MARKER).exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(f"{folder} holds other files. Give --out a new folder, or that of an earlier comparison.")
        lock.acquire()
        (folder / MARKER).write_text(json.dumps({"version": FORMAT_VERSION, **request._asdict()}, indent=2) + "\n")
        (folder / "runs").mkdir(exist_ok=True)
    except filelock.Timeout as error:
        raise InputError(f"Another comparison is running in {folder}. Wait for it, or give another --out.") from error
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Give --out a folder that you can write to.") from error
    try:
        yield
    finally:
        lock.release()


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
        "Scenario": " ".join([request.scenario, *request.assignments]),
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
    shutil.rmtree(folder / "failed", ignore_errors=True)
    lines = []
    for run in (run for run in runs if run.name in failed):
        beat, path = failed[run.name], folder / "failed" / f"{run.name}.txt"
        if beat.trace:
            path.parent.mkdir(exist_ok=True)
            path.write_text(beat.trace, encoding="utf-8")
        lines.append(f"{run.label}, seed {run.scenario.seed} failed: {beat.error}" + f" ({path})" * bool(beat.trace))
    return lines
