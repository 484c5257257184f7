"""The real agent, knowing its power only from a fake hwmon tree and a VE.Direct pty."""

import re
from contextlib import closing

from sunfed.protocol.history import Turn
from support.fake_devices import RIG, Pty, monitor, mppt, write_board
from support.fleet_processes import Processes, needs_mosquitto


@needs_mosquitto
def test_it_trains_when_the_battery_is_high_and_sits_out_when_it_is_low_or_unknown(tmp_path):
    power = RIG | {"system_root": write_board(tmp_path / "board"), "poll_s": 0.2}
    with (
        closing(Pty(tmp_path / "shunt").repeat(b"", 0.05)) as shunt,
        closing(Pty(tmp_path / "mppt").repeat(mppt(13.3, 3), 0.05)) as controller,
        Processes(tmp_path) as fleet,
    ):

        def start(name, **device):
            fleet.agent(name, power=power | device, budget={"rest_s": 0.5, "pause_s": 0.5})

        def turns(name):
            return fleet.history(name, Turn)

        def sits_out(name, pattern):
            before = len(turns(name))
            fleet.wait_for(
                lambda: any(re.search(pattern, turn.reason) and not turn.work for turn in turns(name)[before:])
            )

        def trains(name):
            fleet.wait_for(lambda: any(turn.work and not turn.reason for turn in turns(name)))

        fleet.broker()
        fleet.coordinator(task={"name": "digits"}, round={"gather_s": 0.5}, recipe={"course": "fedavg", "epochs": 1})
        fleet.agent("mains", budget={"pause_s": 0.5})  # keeps rounds coming, so that there are some to sit out
        start("alone", controller=f"vedirect:{controller.path}")  # a first boot, charging at half charge
        start("metered", monitor=f"vedirect:{shunt.path}")  # its monitor is silent
        fleet.wait_for(lambda: all("Connected" in fleet.log(name) for name in ("alone", "metered")))
        sits_out("alone", "charge is unknown")
        sits_out("metered", "sends nothing")
        assert not any(turn.work for turn in turns("alone") + turns("metered"))

        shunt.stream = monitor(13.35, 1, 980)
        controller.stream = mppt(13.5, 0.55, stage=5)
        trains("alone")
        trains("metered")

        controller.stream, shunt.stream = mppt(12.5, 0, stage=0), monitor(13.3, -0.5, 250)
        sits_out("alone", "^0 Wh stored")
        sits_out("metered", "^6[34] Wh stored")

        controller.close()
        sits_out("alone", "cannot be read")
        assert shunt.listen() == b""
