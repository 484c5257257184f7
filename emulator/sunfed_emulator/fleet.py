"""Wires a coordinator and its nodes together, and runs them to the end of a scenario."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sunfed.history import Round
from sunfed.jobs import attempt
from sunfed.learning.trainer import Trainer
from sunfed.messages import COORDINATOR, Message
from sunfed.records import Record
from sunfed.store import Store
from sunfed.task import Shard, Workbench
from sunfed.units import DAY_S
from sunfed_coordinator.course import RESTING
from sunfed_coordinator.jobs import own_selector, run_job
from sunfed_coordinator.rounds import Coordinator
from sunfed_emulator.clock import VirtualClock
from sunfed_emulator.devices import Device
from sunfed_emulator.scenario import Scenario
from sunfed_emulator.stations import NodeStation, Station, World
from sunfed_emulator.storage import BufferedBlobs
from sunfed_emulator.transport import Transport

COMMIT_EVERY_S = 20.0  # of real time
COMMIT_EVERY_BYTES = 256 << 20


class Totals(Record):
    """Running totals for the whole fleet, logged as each round closes."""

    cpu_s: float
    learning_energy_j: float
    bytes_up: int
    bytes_down: int


class Fleet:
    def __init__(self, scenario: Scenario, devices: list[Device], folder: Path, transport: Transport) -> None:
        self.scenario, self.devices, self._transport = scenario, devices, transport
        self.clock, self.store, self._blobs = VirtualClock(), Store(folder), BufferedBlobs(folder / "blobs")
        self.latest: Round | None = None
        self._began_cpu_s = time.process_time()
        bench = Workbench(task=scenario.task, compute=scenario.compute, seed=scenario.seed, folder=str(folder / "work"))
        self._trainer = Trainer(bench, self._blobs)
        world = World(self.clock, self.store, self._blobs, self._send, self._observe)
        trial = scenario.changed(round=scenario.round.changed(first_nodes=len(devices)))
        self.coordinator = Coordinator(trial, {}, own_selector(trial))
        self._hub = Station(COORDINATOR, world, self._coordinator_work)
        self._hub.boot(self.coordinator)
        self._nodes = {
            device.name: NodeStation(
                device, scenario.budget, scenario.serving, world, partial(self._work, Shard(index=i, of=len(devices)))
            )
            for i, device in enumerate(devices)
        }

    def run(self, progress: Callable[[float, Round | None], None]) -> None:
        """Run to the last day or round. `progress` is told the share done, and the latest round."""
        end_s, rounds = self.scenario.days * DAY_S, self.scenario.rounds
        committed_s = shown_s = time.monotonic()
        while not self._is_over() and self.clock.step(end_s):
            if (real_s := time.monotonic()) - shown_s > 0.1:
                shown_s = real_s
                progress(
                    max(self.clock.now_s / end_s, self.coordinator.state.round / rounds if rounds else 0), self.latest
                )
                if real_s - committed_s > COMMIT_EVERY_S or self._blobs.buffered_bytes > COMMIT_EVERY_BYTES:
                    self._commit()
                    committed_s = time.monotonic()
        for device in self.devices:
            device.supply.advance(self.clock.now_s)
        self._commit()
        progress(1.0, self.latest)

    def _is_over(self) -> bool:
        """An emulated fleet gains no data, so a run that counts rounds also ends when its course comes to rest."""
        return self.coordinator.finished or bool(self.scenario.rounds and self.coordinator.waiting_for == RESTING)

    def totals(self) -> Totals:
        return Totals(
            cpu_s=time.process_time() - self._began_cpu_s,
            learning_energy_j=sum(device.supply.learning_j for device in self.devices),
            bytes_up=round(sum(device.wire.bytes["up"] for device in self.devices)),
            bytes_down=round(sum(device.wire.bytes["down"] for device in self.devices)),
        )

    def _work(self, shard: Shard | None, job: Record, share: float = 1.0) -> Record:
        return attempt(self._trainer.run, job, shard, None if share >= 1 else lambda done: done >= share)

    def _coordinator_work(self, job: Record, _share: float) -> Record:
        return run_job(self._blobs, partial(self._work, None), job)

    def _send(self, sender: str, receiver: str, message: Message, payload: bytes) -> None:
        way, station = ("down", self._nodes[receiver]) if sender == COORDINATOR else ("up", self._nodes[sender])
        turn = station.node.state.turn
        arrival_s, energy_j = station.device.wire.carry(way, message, len(payload), turn, self.clock.now_s)
        station.spend(energy_j)
        self._transport.send(sender, receiver, payload)
        target = station if way == "down" else self._hub
        self.clock.at(arrival_s, lambda: target.receive(sender, self._transport.collect(sender, receiver)))

    def _observe(self, row: Record) -> None:
        if isinstance(row, Round):
            self.latest = row
            self.store.log(COORDINATOR, self.clock.now_s, self.totals())

    def _commit(self) -> None:
        stations = (self._hub, *self._nodes.values())
        in_use = set().union(*(station.machine.blobs_in_use() for station in stations if station.machine))
        self._blobs.flush(in_use)
        self.store.commit()
        self._blobs.sweep(in_use)
