"""From methods, seeds and swept values to a list of runs, each checked before any starts."""

import itertools
import math
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sunfed.config.loader import SettingError, Table, leaves, merge, nested, parse_value
from sunfed.config.task import Shard, WorkerConfig
from sunfed.errors import InputError
from sunfed.records import digest_of
from sunfed.storage.blobs import Blobs
from sunfed_emulator.compare.inputs import Inputs, plugin_names
from sunfed_emulator.scenario import Scenario, load_scenario

MAX_RUNS = 100_000
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)


class Request(NamedTuple):
    scenario: str
    methods: Sequence[str] = ()  # none means the scenario's own
    seeds: int = 1  # counted from the scenario's `seed`
    settings: Table = {}  # laid over the scenario
    sweep: Mapping[str, Sequence[Any]] = {}  # the values to try, by dotted key


class Run(NamedTuple):
    name: str  # of its folder; it changes with anything that could change the result
    swept: dict[str, Any]
    scenario: Scenario
    digests: dict[str, str]

    @property
    def label(self) -> str:
        """What the runs that differ only by seed have in common."""
        return ", ".join([self.scenario.method, *(f"{key}={value}" for key, value in self.swept.items())])


def split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes, so that a value may itself be a list."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def parse_sweeps(texts: Iterable[str]) -> dict[str, list[Any]]:
    sweep: dict[str, list[Any]] = {}
    for text in texts:
        key, _, listed = (part.strip() for part in text.partition("="))
        values = split_values(listed)
        if not key or not all(values):
            raise InputError(f"--sweep {text}: write KEY=A,B,C, such as --sweep fleet.battery_wh=120,240.")
        if key in sweep:
            raise InputError(f"--sweep names {key} twice. List all its values in one.")
        sweep[key] = [parse_value(value) for value in values]
    return sweep


def plan(request: Request) -> list[Run]:
    """Seed by seed, so that a comparison that is cut short has tried every method."""
    _check_request(request)
    inputs, methods = Inputs(), [*request.methods] if request.methods else (None,)
    cells: dict[str, Run] = {}
    for method, values in itertools.product(methods, itertools.product(*request.sweep.values())):
        swept = dict(zip(request.sweep, values, strict=True))
        scenario = _load(request, method, swept)
        run = Run("", swept, scenario, inputs.digests(scenario))
        if twin := cells.get(scenario.model_dump_json()):
            raise InputError(f"{twin.label} and {run.label} are the same run. Give each method and value once.")
        cells[scenario.model_dump_json()] = run
    return [_with_seed(run, offset) for offset in range(request.seeds) for run in cells.values()]


def dry_run(runs: Iterable[Run]) -> None:
    """Build the hardware and deal out the data, which finds the faults that settings alone do not show."""
    from sunfed.learning.jobs.context import JobContext
    from sunfed_emulator.devices import build_devices
    from sunfed_emulator.fleet.own_data import node_runners

    by_values = {repr(run.swept): run for run in runs}  # neither depends on the method
    for run in by_values.values():
        task, fleet = run.scenario.task, run.scenario.fleet
        try:
            build_devices(run.scenario)
            with tempfile.TemporaryDirectory() as folder:
                context = JobContext(
                    WorkerConfig(task=task, seed=run.scenario.seed, folder=folder), Blobs(Path(folder))
                )
                if fleet.data:
                    node_runners(context, fleet.data)
                elif task.name != "none" and (task.data or task.name != "cifar10"):  # that one would start a download
                    context.rows(Shard(index=0, of=fleet.nodes))
        except InputError as error:
            values = ", ".join(f"{key}={value}" for key, value in run.swept.items())
            raise InputError(f"with {values}: {error}" if values else str(error)) from error


def _check_request(request: Request) -> None:
    given = dict(leaves(request.settings))
    if request.seeds < 1:
        raise InputError(f"--seeds {request.seeds}: it must be 1 or more.")
    if request.methods and "method" in given:
        raise InputError("--methods and --set method=... both name the method. Leave out the second.")
    for key, values in request.sweep.items():
        if key in ("method", "seed"):
            raise InputError(f"--sweep {key}: use --{key}s for that.")
        if key in given:
            raise InputError(f"{key} is both set and swept. Leave out one of the two.")
        if not values:
            raise InputError(f"--sweep {key} has no values. Give one or more.")
    count = max(1, len(request.methods)) * request.seeds * math.prod(map(len, request.sweep.values()))
    if count > MAX_RUNS:
        raise InputError(f"That would be {count:,} runs, and the limit is {MAX_RUNS:,}. Give fewer seeds or values.")


def _load(request: Request, method: str | None, swept: Table) -> Scenario:
    varied, options = nested(swept), dict.fromkeys(swept, "--sweep")
    if method is not None:
        varied["method"], options["method"] = method, "--methods"
    try:
        scenario = load_scenario(request.scenario, merge(request.settings, varied), options)
    except SettingError as error:
        value = dict(leaves(request.settings)).get(error.key)
        if isinstance(value, str) and len(split_values(value)) > 1:
            raise InputError(f"{error} To try each value, write --sweep {error.key}={value}.") from error
        raise
    if scenario.seed + request.seeds > 1 << 32:
        raise InputError(f"seed = {scenario.seed}: {request.seeds} seeds from there pass 2^32. Start lower.")
    for spec, key in plugin_names(scenario).items():
        if spec.startswith("__main__:"):
            raise InputError(f"{key} = {spec!r}: other processes cannot import that. Move it to a file of its own.")
        if key == "method":  # no rule has its name
            raise InputError(
                f"method = {spec!r} would have no effect, since the scenario or --set names a rule in its place. "
                f"Take that out, or use --sweep budget.rule={spec},... or --sweep selection.rule={spec},..."
            )
    return scenario.changed(compute=scenario.compute.changed(threads=scenario.compute.threads or 1))


def _with_seed(run: Run, offset: int) -> Run:
    scenario = run.scenario.changed(seed=run.scenario.seed + offset)
    digest = digest_of(f"{scenario.model_dump_json()} {list(run.digests.values())}".encode())
    method = re.sub(r"[^A-Za-z0-9_-]", "-", scenario.method)[-32:]
    return run._replace(name=f"{method}-{scenario.seed}-{digest[:12]}", scenario=scenario)
