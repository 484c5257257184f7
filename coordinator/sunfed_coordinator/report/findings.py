"""What is known of the learning: accuracy, faults, labels and counts. `status` and a run's summary share these keys."""

from typing import Any

from sunfed.formatting import counted, some
from sunfed.service.status import MAX_EXPLAINED, Timeline
from sunfed_coordinator.report import accuracy, counts
from sunfed_coordinator.report.accuracy import Facts
from sunfed_coordinator.report.stored_fleet import StoredFleet


def facts(fleet: StoredFleet, timeline: Timeline) -> dict[str, Any]:
    faults = {
        node: {"reason": reason, "left_out": fleet.roster.is_left_out(node)} for node, reason in fleet.faults.items()
    }
    cameras = {"desk": _desk(fleet), "counts": counts.facts(fleet, timeline)}
    return fleet.accuracy.facts() | {"faults": faults, "stall": fleet.health.stall} | cameras


def _desk(fleet: StoredFleet) -> dict[str, Any]:
    """Empty if the coordinator has no pictures of its own."""
    desk = fleet.roster.desk
    if not (desk.labels.by_class or desk.waiting or desk.fault or desk.unused):
        return {}
    return {
        "labels": dict(sorted(desk.labels.by_class.items())),
        "spot_checks": sum(seen for site in desk.labels.spot_checks.values() for seen, _ in site.values()),
        "waiting": desk.waiting,
        "fault": desk.fault,
        "unused": desk.unused,
    }


def camera_headlines(facts: Facts) -> dict[str, str]:
    lines, desk = {}, facts.get("desk")
    if desk and (labels := desk["labels"]):
        pictures, classes = counted(sum(labels.values()), "picture"), counted(len(labels), "class", "classes")
        checks = f", and {counted(desk['spot_checks'], 'spot check')}" if desk["spot_checks"] else ""
        lines["Labels"] = f"{pictures} of {classes}{checks}"
    if desk and desk["waiting"]:
        lines["To review"] = f"{counted(desk['waiting'], 'picture')}, with `sunfed review`"
    return lines | counts.headlines(facts)


def problems(facts: Facts) -> list[str]:
    stalls = [f"Learning has stalled: {facts['stall']}"] if facts.get("stall") else []
    fault = facts.get("desk", {}).get("fault")
    desk = [f"The coordinator's labels cannot be read, so changes to them do not count: {fault}"] if fault else []
    return stalls + desk + _faults(facts, left_out=True, verdict="Left out as faulty")


def notes(facts: Facts) -> list[str]:
    unused = facts.get("desk", {}).get("unused")
    desk = [f"The pictures in the coordinator's train/ are not learnt from: {unused}"] if unused else []
    faults = _faults(facts, left_out=False, verdict="Faulty, but not left out")
    return faults + desk + accuracy.notes(facts) + counts.notes(facts)


def _faults(facts: Facts, left_out: bool, verdict: str) -> list[str]:
    faults = [(node, it["reason"]) for node, it in facts.get("faults", {}).items() if it["left_out"] == left_out]
    lines = [f"{verdict}: {node}, as {reason}" for node, reason in faults[:MAX_EXPLAINED]]
    if others := faults[MAX_EXPLAINED:]:
        lines.append(f"{verdict}: {some(node for node, _ in others)}. nodes.csv and `sunfed status` give the reasons")
    return lines
