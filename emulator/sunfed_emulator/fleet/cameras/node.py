"""An emulated node that has a camera, and no labels."""

from sunfed.protocol.events import Machine
from sunfed.units import HOUR_S
from sunfed_agent.node.resources import NodeSetup
from sunfed_agent.node.station import FramesChanged, StationSender
from sunfed_emulator.devices import Device
from sunfed_emulator.fleet.cameras.station import EmulatedCamera
from sunfed_emulator.fleet.hosts import EmulatedNode, JobFunction, World

LOOK_S = HOUR_S / 2  # a board looks every few seconds, which would change nothing but the run's length


class CameraNode(EmulatedNode):
    """Frames wait while it sleeps or is off, as they do on a camera with its own card."""

    def __init__(
        self, device: Device, setup: NodeSetup, world: World, work: JobFunction, camera: EmulatedCamera, per_day: int
    ) -> None:
        self._camera, self._is_open = camera, not setup.privacy.epsilon  # no budget covers counts or pictures
        self._per_day = per_day if self._is_open else 0
        super().__init__(device, setup, world, work)
        self._clock.at(self._clock.now_s + LOOK_S - 60, self._look)  # so that the last is before the run's end

    def _wrapped(self, machine: Machine) -> Machine:
        saved, spare_bytes = self._world.store.load(self.name), self.node.resources.spare_bytes
        self._sender = StationSender(machine, saved, self._camera.outbox, self._is_open, self._per_day, spare_bytes)
        return self._sender

    def _look(self) -> None:
        now_s = self._clock.now_s
        self._clock.at(now_s + LOOK_S, self._look)
        if not (self._running() and self.node.deployed):
            return
        if work := self._camera.serve(self.node.deployed, now_s, *self._sender.room(now_s)):
            self._world.store.log(self.name, now_s, work.changed(energy_j=self._supply.serve(work.energy_j)))
            self.tell(FramesChanged())
