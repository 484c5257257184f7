"""Keeps the process that holds the model, for as long as there is work."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

import msgpack

from sunfed.ipc.serving_messages import DONE, READY, Request, ServingInit
from sunfed.runtime.predictions import Prediction

COMMAND = [sys.executable, "-m", "sunfed.entrypoints.serving"]
PATIENCE_S = 1800.0  # for one request, which may have to build a TensorRT engine


class Unavailable(Exception):
    """The model could not be loaded. No input is to blame."""


class Crashed(Exception):
    """The child died or hung while it worked on the inputs."""


class Child:
    def __init__(self, orders: ServingInit, warm_s: float, note: Callable[[int, float], None]) -> None:
        self._orders, self._warm_s, self._note = orders, warm_s, note
        self._process: subprocess.Popen[bytes] | None = None
        self._busy = threading.Lock()
        self._timer: threading.Timer | None = None
        self._closed = False

    @property
    def running(self) -> bool:
        return (process := self._process) is not None and process.poll() is None

    def classify(self, request: Request, take: Callable[[Prediction], None]) -> None:
        """Hand each prediction to `take` as it comes, since one table may hold millions."""
        with self._busy:
            start_s, samples = time.monotonic(), 0
            self._after(PATIENCE_S, self._kill)
            try:
                for prediction in self._exchange(request):
                    samples += prediction.error is None
                    take(prediction)
            except BaseException:
                self._end()  # the rest of its answer would be taken for the next one
                raise
            finally:
                self._after(self._warm_s, self._retire)
                self._note(samples, time.monotonic() - start_s)

    def close(self) -> None:
        self._closed = True
        self._kill()
        with self._busy:
            if self._timer:
                self._timer.cancel()
            self._end()

    def _exchange(self, request: Request) -> Iterator[Prediction]:
        greeting = b""
        if not self.running:
            self._end()
            self._process = subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            greeting = self._orders.pack()
        if self._closed:  # looked at after the start, so that `close` either kills this child or is seen here
            raise Unavailable("the agent is stopping")
        process = self._process
        assert process and process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):  # its end shows below
            process.stdin.write(greeting + request.pack())
            process.stdin.flush()
        answers = msgpack.Unpacker(process.stdout.raw, unicode_errors="surrogateescape")  # type: ignore[attr-defined]
        if (first := next(answers, None)) is not READY:
            raise Unavailable(first or f"the serving process ended with status {process.wait()}; its log says why")
        for answer in answers:
            if answer is DONE:
                return
            yield Prediction(*answer)
        raise (Unavailable if self._closed else Crashed)(f"the serving process ended with status {process.wait()}")

    def _after(self, delay_s: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(delay_s, action)
        self._timer.daemon = True
        self._timer.start()

    def _retire(self) -> None:
        with self._busy:
            if self._timer is threading.current_thread():
                self._end()

    def _kill(self) -> None:
        if process := self._process:
            process.kill()  # its files are written atomically

    def _end(self) -> None:
        self._kill()
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:  # closes its pipes, and waits for it
                pass
