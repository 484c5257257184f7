"""Reads jtop through a child process, which may hang, die or repeat itself."""

import contextlib
import json
import math
import os
import subprocess
from pathlib import Path

from sunfed_agent.power.jetson.hwmon import BoardSample

SOCKET = "run/jtop.sock"
FRESH_S = 2.0
PATIENCE_S = 10.0  # without a new sample, start-up included


class JtopError(Exception):
    """The child is of no more use."""


class JtopReader:
    def __init__(self, python: str, now_s: float) -> None:
        command = [python, str(Path(__file__).with_name("jtop_child.py"))]
        try:
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
            )
        except OSError as error:
            raise JtopError(f"{python} cannot be run: {error.strerror}") from error
        assert self._child.stdout
        self._output = self._child.stdout
        os.set_blocking(self._output.fileno(), False)
        self._heard_s, self._uptime_s = now_s, -math.inf
        self._sample: BoardSample | None = None
        self._partial = b""

    def read(self, now_s: float) -> BoardSample | None:
        """Return at once, with None while there is no fresh sample."""
        data = self._output.read(1 << 16)
        if data == b"":
            raise JtopError("its client ended")
        *lines, self._partial = (self._partial[-1000:] + (data or b"")).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # jtop may print notices of its own
                self._take(json.loads(line), now_s)
        if now_s - self._heard_s > PATIENCE_S:
            raise JtopError(f"no new sample for {PATIENCE_S:g} s")
        return self._sample if now_s - self._heard_s <= FRESH_S else None

    def close(self) -> None:
        with self._child:  # closes the pipes and reaps it
            self._child.kill()

    def _take(self, message: str | list[float], now_s: float) -> None:
        if isinstance(message, str):
            raise JtopError(message)
        uptime_s, module_w, junction_c = message
        sample = BoardSample(module_w, junction_c).checked()
        if uptime_s > self._uptime_s and sample.module_w:  # a stalled service hands out its last sample for ever
            self._sample, self._uptime_s, self._heard_s = sample, uptime_s, now_s
