"""A run's figures, as data and in words."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sunfed.protocol.history import Contribution, Round, Turn
from sunfed.units import DAY_S, WH_J
from sunfed_emulator.devices import Device
from sunfed_emulator.fleet.simulation import Fleet
from sunfed_emulator.scenario import Scenario


def summarise(fleet: Fleet) -> dict[str, Any]:
    scenario, devices, progress = fleet.scenario, fleet.devices, fleet.coordinator.state.progress
    rounds: list[Round] = [row.record for row in fleet.store.history(Round)]
    updates: list[Contribution] = [row.record for row in fleet.store.history(Contribution)]
    configs = [update.config for update in updates if update.config]
    taught = Counter(update.node for update in updates if update.work != "check")
    teaching_rounds = sum(round_.work != "check" for round_ in rounds)
    node_time_s = len(devices) * fleet.clock.now_s
    blackout_ratio = sum(device.supply.off_s for device in devices) / node_time_s
    score, by_node = rounds[-1].score if rounds else None, _by_node(fleet)
    reached = (round_.number for round_ in rounds if (_accuracy(round_) or 0) >= scenario.target_accuracy)
    return {
        "method": scenario.method,
        "task": scenario.task.name,
        "seed": scenario.seed,
        "nodes": len(devices),
        "days": fleet.clock.now_s / DAY_S,
        "rounds": len(rounds),
        "accuracy": _accuracy(rounds[-1]) if rounds else None,
        "validation": score.validation if score else None,
        "rounds_to_target": next(reached, None),
        "blackout_ratio": blackout_ratio,
        "awake_ratio": 1 - blackout_ratio - sum(device.supply.asleep_s for device in devices) / node_time_s,
        "participation_ratio": taught.total() / (len(devices) * teaching_rounds) if teaching_rounds else 0.0,
        "active_nodes": taught.total() / teaching_rounds if teaching_rounds else 0.0,
        "jain_index": jain_index([taught[device.name] for device in devices]),
        "below_floor": sum(_is_below_floor(device, scenario) for device in devices),
        "mean_epochs": sum(config.epochs for config in configs) / len(configs) if configs else None,
        **dict(fleet.totals()),
        "hours_slept": sum(node["hours_slept"] for node in by_node.values()),
        "battery_cycles": sum(node["battery_cycles"] for node in by_node.values()) / len(devices),
        "spilled_wh": sum(node["spilled_wh"] for node in by_node.values()),
        "work_scale": scenario.fleet.work_scale,
        "profile": ", ".join(dict.fromkeys(device.profile.board for device in devices)),
        "profile_source": " and ".join(sorted({device.profile.source for device in devices})),
        "solar_notes": list(dict.fromkeys(note for device in devices for note in device.supply.sun.notes)),
        "model": progress.adopted.weights.model if progress and progress.adopted else None,
        "by_node": by_node,
    }


def jain_index(shares: Sequence[float]) -> float | None:
    """1 when all took part equally often, and 1/n when one of n did everything."""
    return sum(shares) ** 2 / (len(shares) * sum(share**2 for share in shares)) if any(shares) else None


def _accuracy(round_: Round) -> float | None:
    """On the coordinator's test data or, if it has none, on the nodes' own test splits."""
    return round_.score.test if round_.accuracy is None and round_.score else round_.accuracy


def _is_below_floor(device: Device, scenario: Scenario) -> bool:
    battery = device.supply.battery
    return battery.stored_j < scenario.selection.floor_share * scenario.fleet.start_charge * battery.capacity_j


def _by_node(fleet: Fleet) -> dict[str, Any]:
    outcomes: dict[str, Counter[str]] = {device.name: Counter() for device in fleet.devices}
    for node, _, turn in fleet.store.history(Turn):
        if not turn.unasked:
            outcomes[node][turn.did] += 1
    return {
        name: {"sat_out": counts.pop("", 0), "configurations": dict(counts.most_common()), **device.supply.facts()}
        for device, (name, counts) in zip(fleet.devices, outcomes.items(), strict=True)
    }


def describe(facts: dict[str, Any]) -> dict[str, str]:
    """The headline figures, for the terminal and the report alike."""
    if facts["task"] == "none":
        from sunfed_emulator.energy import energy_run

        return energy_run.describe(facts)
    energy_j, accuracy = facts["learning_energy_j"], facts["accuracy"]
    return {
        "Method": f"{facts['method']} on {facts['task']}, {facts['nodes']} nodes",
        "Rounds": f"{facts['rounds']} in {facts['days']:.3g} days",
        "Accuracy": "not measured" if accuracy is None else f"{accuracy:.1%}",
        "Participation": f"{facts['participation_ratio']:.1%}",
        "Blackout": f"{facts['blackout_ratio']:.1%} of node time",
        "Asleep": f"{facts['hours_slept']:,.0f} node hours",
        "Learning energy": f"{energy_j / WH_J:,.1f} Wh" if energy_j > 10 * WH_J else f"{energy_j:,.1f} J",
        "Traffic": f"{facts['bytes_up'] / 1e6:,.1f} MB up, {facts['bytes_down'] / 1e6:,.1f} MB down",
    }


def caveats(facts: dict[str, Any]) -> list[str]:
    if facts["task"] == "none":
        from sunfed_emulator.energy import energy_run

        return energy_run.caveats(facts)
    scale = facts["work_scale"]
    scaled = "training's time and energy are " + ("not scaled" if scale == 1 else "multiplied by this for every method")
    return [
        f"Joules are emulated, from the {facts['profile_source']} cost table for {facts['profile']}.",
        f"fleet.work_scale is {scale:,.10g}: {scaled}.",
        *facts["solar_notes"],
        *[f"No model was learnt by {facts['method']}. rounds.csv and turns.csv say why."] * (not facts["model"]),
    ]
