"""Answers `client.predict` on a Unix socket, one call at a time."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack

from sunfed.errors import InputError
from sunfed.runtime.predictions import Prediction
from sunfed_agent.serving.child import Crashed, Unavailable
from sunfed_agent.serving.client import MAX_CALL_BYTES, VERSION

logger = logging.getLogger(__name__)

SILENCE_S = 10.0  # after which a caller makes way for the next

Classify = Callable[[tuple[Any, ...], Callable[[Prediction], None]], None]


class Calls:
    def __init__(self, path: Path, classify: Classify) -> None:
        self._path, self._classify = path, classify
        self._closed = False
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            if path.is_socket():  # left by a power cut
                path.unlink()
            self._listener.bind(str(path))
            path.chmod(0o660)
            self._listener.listen()
        except OSError as error:
            self._listener.close()
            raise InputError(
                f"serving.socket = '{path}': {error.strerror}. Give a new name in a folder that the agent can write to"
            ) from error
        self._thread = threading.Thread(target=self._listen, name="serving calls", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as nudge:
            nudge.connect(str(self._path))  # closing a socket does not wake the thread that waits on it
            self._thread.join(SILENCE_S)
        self._listener.close()
        self._path.unlink(missing_ok=True)

    def _listen(self) -> None:
        while True:
            with self._listener.accept()[0] as connection:
                if self._closed:
                    return
                connection.settimeout(SILENCE_S)
                try:
                    connection.sendall(msgpack.packb(self._answer(connection)))
                except OSError as error:
                    logger.info("A caller on %s went away (%s)", self._path, error)

    def _answer(self, connection: socket.socket) -> str | None:
        """Send the predictions, and return what went wrong, if anything."""
        try:
            with connection.makefile("rb", buffering=0) as stream:
                version, inputs = msgpack.Unpacker(stream, max_buffer_size=MAX_CALL_BYTES).unpack()
            # A text would be read as a path, with the agent's rights in place of the caller's.
            if version != VERSION or not all(isinstance(item, bytes | list | dict) for item in inputs):
                raise ValueError
            self._classify(tuple(inputs), lambda prediction: connection.sendall(msgpack.packb(prediction)))
        except (msgpack.UnpackException, ValueError, TypeError):
            return "the agent cannot read this call. Give paths, files' bytes or arrays, with the agent's own sunfed"
        except (Unavailable, Crashed) as error:
            return str(error)
        return None
