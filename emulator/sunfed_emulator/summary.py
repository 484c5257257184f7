"""A run's figures, as data and in words."""

from collections import Counter
from typing import Any

from sunfed.history import Round, Turn
from sunfed.units import DAY_S, WH_J
from sunfed_emulator.fleet import Fleet


def summarise(fleet: Fleet) -> dict[str, Any]:
    scenario, devices, version = fleet.scenario, fleet.devices, fleet.coordinator.state.version
    rounds: list[Round] = [row.record for row in fleet.store.history(Round)]
    updates = [contribution for round_ in rounds for contribution in round_.contributions]
    node_time_s = len(devices) * fleet.clock.now_s
    blackout_ratio = sum(device.supply.off_s for device in devices) / node_time_s
    return {
        "method": scenario.method,
        "task": scenario.task.name,
        "seed": scenario.seed,
        "nodes": len(devices),
        "days": fleet.clock.now_s / DAY_S,
        "rounds": len(rounds),
        "accuracy": rounds[-1].accuracy if rounds else None,
        "blackout_ratio": blackout_ratio,
        "awake_ratio": 1 - blackout_ratio,
        "participation_ratio": len(updates) / (len(devices) * len(rounds)) if rounds else 0.0,
        "mean_epochs": sum(update.config.epochs for update in updates) / len(updates) if updates else None,
        **dict(fleet.totals()),
        "work_scale": scenario.fleet.work_scale,
        "profile": devices[0].profile.board,
        "profile_source": devices[0].profile.source,
        "model": version and version.model,
        "by_node": _by_node(fleet),
    }


def _by_node(fleet: Fleet) -> dict[str, Any]:
    outcomes: dict[str, Counter[str]] = {device.name: Counter() for device in fleet.devices}
    for node, _, turn in fleet.store.history(Turn):
        outcomes[node][str(turn.config or "")] += 1
    return {
        node: {"sat_out": counts.pop("", 0), "configurations": dict(counts.most_common())}
        for node, counts in outcomes.items()
    }


def describe(facts: dict[str, Any]) -> dict[str, str]:
    """The headline figures, for the terminal and the report alike."""
    energy_j, accuracy = facts["learning_energy_j"], facts["accuracy"]
    return {
        "Method": f"{facts['method']} on {facts['task']}, {facts['nodes']} nodes",
        "Rounds": f"{facts['rounds']} in {facts['days']:.3g} days",
        "Accuracy": "not measured" if accuracy is None else f"{accuracy:.1%}",
        "Participation": f"{facts['participation_ratio']:.1%}",
        "Blackout": f"{facts['blackout_ratio']:.1%} of node time",
        "Learning energy": f"{energy_j / WH_J:,.1f} Wh" if energy_j > 10 * WH_J else f"{energy_j:,.1f} J",
        "Traffic": f"{facts['bytes_up'] / 1e6:,.1f} MB up, {facts['bytes_down'] / 1e6:,.1f} MB down",
    }


def caveats(facts: dict[str, Any]) -> list[str]:
    scale = facts["work_scale"]
    scaled = "training's time and energy are " + ("not scaled" if scale == 1 else "multiplied by this for every method")
    return [
        f"Joules are emulated, from the {facts['profile_source']} cost table for {facts['profile']}.",
        f"fleet.work_scale is {scale:,.10g}: {scaled}.",
    ]
