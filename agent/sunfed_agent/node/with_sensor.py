"""Joins a node to its sensor, giving the machine that a host drives."""

from collections.abc import Callable

from sunfed.protocol.events import Action, Event, Wrapper
from sunfed_agent.node.machine import Node
from sunfed_agent.power.sensor import Sensor


class SensingNode(Wrapper):
    def __init__(self, node: Node, sensor: Sensor, now_s: float, hold: Callable[[], str] = str) -> None:
        """`hold` gives any reason not to work that the sensor does not know of."""
        super().__init__(node)
        self._node, self._sensor, self._hold = node, sensor, hold
        self._work_w = 0.0
        node.resources.budget.remember(sensor.recall(now_s))

    def handle(self, event: Event, now_s: float) -> list[Action]:
        reading, hold = self._sensor.read(now_s), self._hold()
        actions = self._node.handle(event, now_s, reading._replace(hold=hold) if hold else reading)
        if (work_w := self._node.running.work_w) != self._work_w:
            self._work_w = work_w
            self._sensor.note_job(work_w)
        return actions
