"""The only code that runs as root beside the agent: it reads a number of seconds, and suspends the board that long.

systemd starts it for each connection to `sunfed-suspend.socket`, with the connection as standard input and output.
"""

import re
import sys
from contextlib import suppress
from pathlib import Path

SHORTEST_S = 20  # a shorter alarm may ring before the board is asleep, and then nothing would wake it
LONGEST_S = 6 * 3600
WOKE = "woke"


def answer(request: bytes, sysfs: Path) -> str:
    """Return WOKE, or why the board did not sleep."""
    if not re.fullmatch(rb"[0-9]{1,6}\n", request) or not SHORTEST_S <= int(request) <= LONGEST_S:
        return f"the request must be a whole number of seconds from {SHORTEST_S} to {LONGEST_S}"
    alarm, successes = sysfs / "class/rtc/rtc0/wakealarm", sysfs / "power/suspend_stats/success"
    try:
        if "[deep]" not in (sysfs / "power/mem_sleep").read_text():
            return "deep sleep is not selected in /sys/power/mem_sleep"
        before = successes.read_text()
        alarm.write_text("0")  # the kernel refuses a new alarm while one is pending
        alarm.write_text(f"+{int(request)}")
        if not alarm.read_text().strip():
            return "the real-time clock did not take the alarm"
        (sysfs / "power/state").write_text("mem")  # returns on waking
        return WOKE if successes.read_text() != before else "the kernel returned without sleeping"
    except OSError as error:
        return str(error)
    finally:
        with suppress(OSError):
            alarm.write_text("0")


if __name__ == "__main__":
    print(answer(sys.stdin.buffer.readline(8), Path("/sys")))
