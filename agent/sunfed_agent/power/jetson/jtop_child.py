"""Prints jtop's readings, a line of JSON each. The system's Python runs this file, and nothing imports it.

jetson-stats is AGPL, must match the version of its service, and can block for ever, so it lives in its own process.
"""

import json
import os
import sys
import threading

INTERVAL_S = 0.5


def _end_with_the_agent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_end_with_the_agent, daemon=True).start()
    try:
        from jtop import jtop

        with jtop(interval=INTERVAL_S) as board:
            while board.ok():
                # The total may be a sum, or even a battery sensor, so the module's input is picked by name.
                total = board.power.get("tot", {})
                rail = total if total.get("name") == "VDD_IN" else board.power["rail"]["VDD_IN"]
                junction = {name.lower(): zone["temp"] for name, zone in board.temperature.items()}.get("tj")
                print(json.dumps([board.uptime.total_seconds(), rail["power"] / 1000, junction]), flush=True)
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"[:200]), flush=True)


if __name__ == "__main__":
    main()
