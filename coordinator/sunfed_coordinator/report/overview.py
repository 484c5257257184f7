"""The fleet at a glance, from a coordinator's store or an emulated run's. It reads only the newest rows."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

from sunfed import formatting
from sunfed.config import thresholds
from sunfed.protocol.history import Contribution, Hour, Round, Slept, Totals, Turn
from sunfed.protocol.messages import COORDINATOR
from sunfed.records import Keyed
from sunfed.service import run_lock
from sunfed.service.status import NodeView, Overview, Timeline, last_mark, some
from sunfed.storage.store import Row, Store
from sunfed.units import HOUR_S
from sunfed_coordinator import orders
from sunfed_coordinator.state.node_reports import CONDITION, CoordinatorHealth, NodeReport, NodeTotals

OFF_S = 3 * HOUR_S  # an emulated node that is neither asleep nor logging its hours has run out


def emulated_nodes(store: Store) -> list[str]:
    """An emulated run keeps its nodes' own state beside the coordinator's."""
    return [owner for owner in store.owners() if not owner.startswith("@")]


def timeline_of(store: Store) -> Timeline:
    if not emulated_nodes(store):
        return Timeline.of(store) or Timeline(time.time(), 0.0)
    return Timeline(max((row.at_s for kind in (Hour, Turn, Round) for row in store.newest(kind, None, 1)), default=0))


def overview(store: Store | None, folder: Path) -> Overview:
    """`store` is None if the coordinator has never run."""
    if store is None:
        view = Overview("coordinator", Timeline(time.time(), 0.0), False, [], headlines={"Coordinator": "not running"})
        view.problems.append("The coordinator has never run. Start it with `sunfed coordinator`")
        return view
    names = emulated_nodes(store)
    view = _of_run(store, names) if names else _of_coordinator(store, folder)
    _add_learning(view, store)
    classes = {name for holding in _rows(store, "holding/").values() for name in holding["classes"]}
    view.notes += thresholds.lookalikes(classes)[:10]
    return view


def sums_by_node(store: Store) -> dict[str, NodeTotals]:
    """A coordinator keeps these. An emulated run has all its history, so they are added up."""
    if not (names := emulated_nodes(store)):
        return {name: NodeReport.model_validate(heard).sums for name, heard in _rows(store, "heard/").items()}
    sums = dict.fromkeys(names, NodeTotals())
    for kind in (Contribution, Turn, Slept):
        for owner, _, row in store.newest(kind):
            if not row.get("unasked"):
                name = row.get("node", owner)
                sums[name] = sums.get(name, NodeTotals()).after(kind.model_validate(row))
    return sums


def sums_of(store: Store, name: str) -> NodeTotals:
    """One node's, on a coordinator."""
    return NodeReport.model_validate(_rows(store, f"heard/{name}").get("", {})).sums


def _of_run(store: Store, names: list[str]) -> Overview:
    timeline, nodes = timeline_of(store), []
    for name in names:
        node = NodeView(name, "unheard")
        if last := _last(store, Hour, name):
            hour, node.heard_ago_s = last.record, timeline.now_s - last.at_s
            node.note_battery(hour["stored_j"], hour["capacity_j"], hour["threshold_j"], hour["load_w"])
            node.state = "awake" if node.heard_ago_s < OFF_S else "silent"
        if (nap := _last(store, Slept, name)) and (left_s := nap.at_s + nap.record["duration_s"] - timeline.now_s) > 0:
            node.state, node.wakes_in_s = "asleep", left_s
        node.note_last_turn(store)
        nodes.append(node)
    view = Overview("run", timeline, False, nodes, headlines={"Emulated run": f"at {timeline.words(timeline.now_s)}"})
    view.judge_nodes()
    view.problems, view.notes = [], view.problems + view.notes  # it is over, so there is nothing to act on
    return view


def _of_coordinator(store: Store, folder: Path) -> Overview:
    timeline, standing = timeline_of(store), orders.read(folder)
    condition = CoordinatorHealth.model_validate(store.load(COORDINATOR, CONDITION).get(CONDITION, {}))
    heard = {name: NodeReport.model_validate(row) for name, row in _rows(store, "heard/").items()}
    rejected, running = _rows(store, "stranger/"), run_lock.is_running(folder)
    # A coordinator that is down hears nobody, so its nodes are shown as it last knew them.
    seen_s = mark.now_s if not running and (mark := last_mark(store)) else timeline.now_s
    nodes = []
    for name in sorted({*heard, *rejected, *_rows(store, "member/"), *standing.revoked}):
        node = NodeView(name, "unheard")
        if (latest := heard.get(name)) and latest.status:
            node = NodeView.of(name, latest.status, seen_s - latest.at_s)
            node.note_last_turn(store)
        if name in standing.revoked:
            node = NodeView(name, "revoked")
        elif name in rejected:
            node.state = "outdated" if rejected[name].get("outdated") else "refused"
            node.wakes_in_s, node.reason = None, rejected[name]["problem"]
        nodes.append(node)
    view = Overview("coordinator", timeline._replace(now_s=seen_s), running, nodes)
    view.facts = condition.model_dump() | {"mode": standing.mode, "page": condition.page * running}
    view.facts["inference_j"] = sum(node.sums.inference_j for node in heard.values())
    _add_condition(view, condition, standing.mode, timeline.now_s - seen_s)
    view.judge_nodes()
    statuses = {name: node.status for name, node in heard.items() if node.status and name not in standing.revoked}
    if others := [f"{name} ({it.release})" for name, it in statuses.items() if it.release != condition.release]:
        view.notes.append(f"On another release than {condition.release}: {some(others)}")
    if assuming := [name for name, status in statuses.items() if status.costs != "measured"]:
        view.notes.append(f"Joules come from an assumed cost table on {len(assuming)} of {len(statuses)} nodes")
    if gaps := [f"{name} ({node.lost:,.0f} rows)" for name, node in heard.items() if node.lost]:
        view.notes.append(f"History that never arrived: {some(gaps)}")
    return view


def _add_condition(view: Overview, condition: CoordinatorHealth, mode: str, down_s: float) -> None:
    state = "running" if view.running else "finished" if condition.finished else "not running"
    details = [state, f"trial {mode}" * (mode != "running"), condition.release and f"release {condition.release}"]
    view.headlines["Coordinator"] = ", ".join(filter(None, details))
    if not view.running:
        view.headlines["As of"] = view.timeline.words(view.timeline.now_s, dated=True)
    if condition.method:
        view.headlines["Method"] = condition.method
    if view.running and condition.waiting_for:
        view.headlines["Waiting"] = condition.waiting_for
    if state == "not running":
        view.problems.append(f"The coordinator is not running. This is how things stood {formatting.span(down_s)} ago")
    if condition.failure:
        view.problems.append(f"The coordinator is held up, as {condition.failure}")


def _add_learning(view: Overview, store: Store) -> None:
    states = Counter(node.state for node in view.nodes)
    view.headlines["Nodes"] = ", ".join(f"{count:,} {state}" for state, count in states.most_common()) or "none yet"
    last, totals = _last(store, Round, COORDINATOR), _last(store, Totals, COORDINATOR)
    accuracy, validation = accuracies(last.record) if last else (None, None)
    spent = Totals.model_validate(totals.record if totals else {})
    view.facts |= {"rounds": last.record["number"] if last else 0, "accuracy": accuracy, "validation": validation}
    view.facts |= {"round_ago_s": last and view.timeline.now_s - last.at_s, **spent.model_dump(exclude={"cpu_s"})}
    when = f", the last {formatting.span(view.facts['round_ago_s'])} ago" if last else ""
    view.headlines["Rounds"] = f"{view.facts['rounds']:,}{when}"
    scores = [
        f"{share:.1%} {on}" for on, share in (("test", accuracy), ("validation", validation)) if share is not None
    ]
    view.headlines["Accuracy"] = ", ".join(scores) or "not measured yet"
    view.headlines["Learning energy"] = formatting.energy(spent.learning_energy_j)
    if view.facts.get("inference_j"):
        view.headlines["Inference energy"] = formatting.energy(view.facts["inference_j"])
    view.headlines["Traffic to the last round"] = (
        f"{spent.bytes_up / 1e6:,.1f} MB up, {spent.bytes_down / 1e6:,.1f} MB down"
    )
    if last and last.record["note"]:
        view.notes.append(f"Round {last.record['number']}: {last.record['note']:.300}")


def accuracies(round_: dict[str, Any]) -> tuple[float | None, float | None]:
    """On test data, which is the coordinator's or else the nodes' own splits, and on validation data."""
    score = round_["score"] or {}
    return score.get("test") if round_["accuracy"] is None else round_["accuracy"], score.get("validation")


def _rows(store: Store, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): row for key, row in store.load(COORDINATOR, prefix).items()}


def _last(store: Store, kind: type[Keyed], owner: str) -> Row | None:
    return next(store.newest(kind, owner, 1), None)
