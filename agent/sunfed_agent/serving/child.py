"""Keeps the process that holds the model, for as long as there is work."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from sunfed.ipc.child import Child, Exited, OnDemand
from sunfed.ipc.serving_messages import DONE, READY, Request, ServingInit
from sunfed.runtime.predictions import Prediction

COMMAND = [sys.executable, "-m", "sunfed.entrypoints.serving"]
SILENT_S = 1800.0  # the first answer may have to wait for a TensorRT engine to be built


class Unavailable(Exception):
    """The model could not be loaded. No input is to blame."""


class Crashed(Exception):
    """The child died or hung while it worked on the inputs."""


class ServingChild:
    def __init__(self, init: ServingInit, warm_s: float, note: Callable[[int, float], None]) -> None:
        self._process, self._warm_s, self._note = OnDemand(init.pack()), warm_s, note
        self._busy = threading.Lock()
        self._closed = False

    @property
    def running(self) -> bool:
        return self._process.running

    def classify(self, request: Request, take: Callable[[Prediction], None]) -> None:
        """Hand each prediction to `take` as it comes, since one table may hold millions."""
        with self._busy:
            start_s, samples = time.monotonic(), 0
            try:
                with self._process.use(COMMAND, self._warm_s) as child:
                    if self._closed:  # checked after the start, so that `close` either kills this child or is seen
                        raise Unavailable("the agent is stopping")
                    child.send(request.pack())
                    if (first := self._receive(child, Unavailable)) is not READY:
                        raise Unavailable(first)
                    while (answer := self._receive(child, Crashed)) is not DONE:
                        if isinstance(answer, str):
                            raise Unavailable(answer)
                        prediction = Prediction(*answer)
                        samples += prediction.error is None
                        take(prediction)
            finally:
                self._note(samples, time.monotonic() - start_s)

    def close(self) -> None:
        self._closed = True
        self._process.close()
        with self._busy:  # a request in progress ends as soon as it misses its child
            pass

    def _receive(self, child: Child, fault: type[Exception]) -> Any:
        try:
            return child.receive(SILENT_S)
        except TimeoutError as error:
            raise fault(f"the serving process hung for {SILENT_S:.0f} s, and was killed") from error
        except Exited as error:
            if self._closed:
                raise Unavailable("the agent is stopping") from error
            advice = "; its log says why" if fault is Unavailable else ""
            raise fault(f"the serving process {error}{advice}") from error
