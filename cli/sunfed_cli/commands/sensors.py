"""`sunfed sensors`."""

from typing import Annotated

import typer

from sunfed_cli.options import Json

SILENCE_S = 5.0
WATCH_EVERY_S = 1.0


def command(
    device: Annotated[
        str,
        typer.Argument(metavar="KIND:PATH", help="Such as vedirect:/dev/ttyUSB0 or ina226:/dev/i2c-7,shunt_mohm=10."),
    ],
    as_json: Json = False,
) -> None:
    """Watch one battery monitor or charge controller. With --json, print one reading and exit."""
    import json
    import math
    import signal
    import time
    from contextlib import closing, suppress

    from sunfed.errors import InputError
    from sunfed_agent.power.devices import parse_device
    from sunfed_agent.power.devices.port import Port

    try:
        port = Port(parse_device(device), SILENCE_S)
    except ValueError as error:
        raise InputError(f"{device!r}: {error}.") from error
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True  # Python discards the exception if it is raised in a finaliser, such as a serial port's
        raise KeyboardInterrupt

    with closing(port), suppress(KeyboardInterrupt):
        signal.signal(signal.SIGINT, interrupt)  # a script's background commands start with the signal ignored
        if as_json:
            if not (sample := port.wait()):
                raise InputError(f"{port.problem}. {port.remedy}.")
            print(
                json.dumps({key: None if value in (math.inf, "") else value for key, value in sample._asdict().items()})
            )
            return
        shown = ""
        while True:  # a device that is missing may be plugged in at any moment
            sample = port.wait()
            if interrupted:
                return
            line = sample.describe() if sample and not port.failed else f"{port.problem}. {port.remedy}."
            if line != shown or not port.failed:
                print(time.strftime("%H:%M:%S"), shown := line, flush=True)
            time.sleep(WATCH_EVERY_S)
