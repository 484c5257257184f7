"""The smallest panel for each battery with which a node meets its needs, found by simulating the trace."""

import bisect
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from sunfed.errors import InputError
from sunfed.records import Record, Share
from sunfed.units import DAY_S, WH_J
from sunfed_agent.control.costs import training_w
from sunfed_coordinator.report import figures
from sunfed_coordinator.report.page import write_sections
from sunfed_coordinator.report.page_data import Section
from sunfed_emulator.devices import build_devices, on_panel
from sunfed_emulator.energy.budget_loop import simulate
from sunfed_emulator.hardware.supply import Supply
from sunfed_emulator.scenario import Scenario
from sunfed_emulator.summary import frost_notes

# Round numbers about an eighth apart, for panels and batteries alike.
_DECADE = (10, 11, 12, 14, 16, 18, 20, 22, 25, 28, 32, 36, 40, 45, 50, 55, 60, 70, 80, 90)
SIZES = [size * 10**power / 100 for power in range(9) for size in _DECADE]
AUTONOMY_DAYS = (1, 1.5, 2.5, 4, 7)  # the batteries tried, in days of need
LARGEST_PANEL = 40  # times the panel whose mean yield equals the need


class Needs(Record):
    awake: Share = 0.99
    train_days: Share = 0.9  # the share of days on which all of `fleet.train_wh` must be trained
    battery_wh: Annotated[tuple[Annotated[float, Field(gt=0, le=1e6)], ...], Field(max_length=12)] = ()


class Design(NamedTuple):
    battery_wh: float
    panel_w: float | None  # unknown if the trace is the output of a panel of unknown size
    daily_wh: float  # the panel's mean yield
    awake_ratio: float
    train_days_ratio: float
    battery_cycles: float
    spilled_ratio: float


class Site:
    def __init__(self, scenario: Scenario, needs: Needs) -> None:
        self.scenario, self.needs = scenario, needs
        if scenario.fleet.nodes != 1:
            raise InputError(f"fleet.nodes = {scenario.fleet.nodes}: one node is sized at a time. Leave it at 1.")
        for key in ("panel_w", "daily_wh"):
            if getattr(scenario.solar, key) is not None:
                raise InputError(f"solar.{key} sets the panel's size, which is what is being sought. Remove it.")
        # Sizes are multiples of one watt of panel or, where the trace has no rating, of one watt-hour a day.
        try:
            (device,), self.rated = build_devices(scenario.changed(solar=scenario.solar.changed(panel_w=1))), True
        except InputError:  # any other fault is raised again
            (device,), self.rated = build_devices(scenario.changed(solar=scenario.solar.changed(daily_wh=1))), False
        self._sun, self._train_w = device.supply.sun, training_w(device.profile)
        self.load_w, self.upkeep_w = device.supply.base_load_w, device.upkeep_w
        self.train_wh, first = scenario.fleet.train_wh or 0.0, round(-self._sun.begin_s / self._sun.step_s)
        in_run = self._sun.power_w[first : first + round(scenario.days * DAY_S / self._sun.step_s)]
        self._unit_wh = sum(in_run) * self._sun.step_s / WH_J / scenario.days
        self.notes = frost_notes([device.supply], scenario.days)
        self._need_wh = 24 * self.load_w + self.train_wh
        if not self._unit_wh:
            raise InputError(f"solar.trace = {scenario.solar.trace!r} has no sun in the run. Give a trace that has.")
        if self.load_w == self.upkeep_w and not self.train_wh:
            raise InputError("The node needs no energy. Give --load-w or --train-wh a value above 0.")
        if self.train_wh > 24 * self._train_w:
            raise InputError(
                f"--train-wh {self.train_wh:g}: training draws {self._train_w:g} W, which is "
                f"{24 * self._train_w:g} Wh a day at most. Ask for less."
            )

    def batteries_wh(self) -> list[float]:
        usual = (min(SIZES, key=lambda size: abs(size - days * self._need_wh)) for days in AUTONOMY_DAYS)
        return sorted(set(self.needs.battery_wh or usual))

    def designs(self) -> Iterator[tuple[float, Design | None]]:
        """Each battery, with its smallest panel if any will do."""
        even = self._need_wh / self._unit_wh
        panels = [size for size in SIZES if even / 10 <= size <= even * LARGEST_PANEL]
        index = len(panels)
        for battery_wh in self.batteries_wh():
            trial = functools.cache(functools.partial(self.trial, battery_wh))
            index = _first(panels, trial, index)
            yield battery_wh, trial(panels[index]) if index < len(panels) else None

    def trial(self, battery_wh: float, panel: float) -> Design | None:
        """Simulate the trace, and give up as soon as a need can no longer be met."""
        days, budget = self.scenario.days, self.scenario.budget
        fleet = self.scenario.fleet.changed(train_wh=self.train_wh)
        supply = Supply(on_panel(self._sun, panel), battery_wh * WH_J, self.load_w, fleet, budget)
        spare_s, spare_days = (1 - self.needs.awake) * days * DAY_S, (1 - self.needs.train_days) * days + 1e-9
        short_days, before_j = 0, 0.0
        for index, hour in enumerate(simulate(supply, budget, self._train_w, days)):
            if index % 24 == 23:
                short_days += hour.learning_j - before_j < self.train_wh * WH_J - 1e-3
                before_j = hour.learning_j
                if hour.off_s or hour.asleep_s > spare_s or short_days > spare_days:
                    return None
        facts = supply.facts()
        return Design(
            battery_wh,
            panel if self.rated else None,
            panel * self._unit_wh if self.rated else panel,
            1 - supply.asleep_s / (days * DAY_S),
            1 - short_days / days,
            facts["battery_cycles"],
            facts["spilled_wh"] / facts["harvested_wh"],
        )


def _first(panels: list[float], trial: Callable[[float], Design | None], near: int) -> int:
    """The index of the smallest panel that will do. It is usually just below `near`, the last battery's."""
    low, high = 0, len(panels)
    if near < high:
        probe, step = near - 1, 2
        while probe >= 0 and trial(panels[probe]):
            high, probe, step = probe, probe - step, 2 * step
        low = max(0, probe + 1)
        if low == near and trial(panels[near]):
            return near
    return bisect.bisect_left(panels, True, low, high, key=lambda panel: trial(panel) is not None)


def describe(site: Site) -> dict[str, str]:
    needs, trace = site.needs, site.scenario.solar.trace
    training = f"{site.train_wh:g} Wh a day, on at least {100 * needs.train_days:g}% of days"
    upkeep = f", and {site.upkeep_w:.2g} W for the link's keep-alives and reports" if site.upkeep_w else ""
    return {
        "Sun": f"{Path(trace if isinstance(trace, str) else trace[0]).name}, {site.scenario.days} days",
        "Load": f"{site.load_w - site.upkeep_w:g} W{upkeep}",
        "Awake": f"at least {100 * needs.awake:g}% of the time, with no blackout",
        "Training": training if site.train_wh else "none",
    }


def caveats(site: Site) -> list[str]:
    return [
        "These are the smallest sizes that get through this trace, with nothing added for a worse year, dirt or snow.",
        "To allow for an aged battery, add --set fleet.battery_health=0.8.",
        *site.notes,
        *([] if site.rated else ["The trace gives no panel rating, so panels are given by their mean yield."]),
    ]


def table(designs: dict[float, Design | None]) -> list[dict[str, str]]:
    names = ("Battery, Wh", "Panel, W", "Yield, Wh/day", "Awake", "Days trained", "Cycles", "Spilled")
    return [dict(zip(names, _cells(battery_wh, design), strict=True)) for battery_wh, design in designs.items()]


def _cells(battery_wh: float, design: Design | None) -> tuple[str, ...]:
    if not design:
        return f"{battery_wh:g}", "none will do", "", "", "", "", ""
    return (
        f"{battery_wh:g}",
        f"{design.panel_w:g}" if design.panel_w else "-",
        f"{design.daily_wh:.0f}",
        f"{design.awake_ratio:.1%}",
        f"{design.train_days_ratio:.0%}",
        f"{design.battery_cycles:.0f}",
        f"{design.spilled_ratio:.0%}",
    )


def write_plot(path: Path, site: Site, designs: dict[float, Design | None]) -> None:
    found = [design for design in designs.values() if design]
    panels = [design.panel_w or design.daily_wh for design in found]
    line: figures.Figure = {
        "x": [design.battery_wh for design in found],
        "y": panels,
        "text": [f"{panel:g}" for panel in panels],
    }
    line |= {"mode": "lines+markers+text", "textposition": "top right", "cliponaxis": False}
    y_title = "Panel, W" if site.rated else "Yield, Wh a day"
    figure = figures.plot([line | {"line": {"color": figures.BLUE}}], "Battery, Wh", y_title, 420)
    figure["layout"]["xaxis"]["rangemode"] = "tozero"
    section = Section("The smallest panel for each battery", figure, "As a table", table(designs))
    try:
        write_sections(path, "sunfed sizing", describe(site), caveats(site), [section])
    except OSError as error:
        raise InputError(f"--out {path}: {error.strerror}. Give a file in a folder that can be written.") from error
