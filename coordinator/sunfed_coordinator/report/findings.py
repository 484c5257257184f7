"""What is known of the learning: accuracy, faulty nodes and a stall. `status` and a run's summary share these keys."""

from typing import Any

from sunfed.formatting import some
from sunfed_coordinator.report import accuracy
from sunfed_coordinator.report.accuracy import Facts
from sunfed_coordinator.report.stored_fleet import StoredFleet

MAX_EXPLAINED = 5  # faulty nodes of one kind that get a line of their own


def facts(fleet: StoredFleet) -> dict[str, Any]:
    faults = {
        node: {"reason": reason, "left_out": fleet.roster.is_left_out(node)} for node, reason in fleet.faults.items()
    }
    return fleet.accuracy.facts() | {"faults": faults, "stall": fleet.health.stall}


def problems(facts: Facts) -> list[str]:
    stalls = [f"Learning has stalled: {facts['stall']}"] if facts.get("stall") else []
    return stalls + _faults(facts, left_out=True, verdict="Left out as faulty")


def notes(facts: Facts) -> list[str]:
    return _faults(facts, left_out=False, verdict="Faulty, but not left out") + accuracy.notes(facts)


def _faults(facts: Facts, left_out: bool, verdict: str) -> list[str]:
    faults = [(node, it["reason"]) for node, it in facts.get("faults", {}).items() if it["left_out"] == left_out]
    lines = [f"{verdict}: {node}, as {reason}" for node, reason in faults[:MAX_EXPLAINED]]
    if others := faults[MAX_EXPLAINED:]:
        lines.append(f"{verdict}: {some(node for node, _ in others)}. nodes.csv and `sunfed status` give the reasons")
    return lines
