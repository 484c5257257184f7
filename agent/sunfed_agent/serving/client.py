"""The Python call, for programs on the node. The agent does the work, so the model is loaded and metered once."""

import os
import socket
from pathlib import Path
from typing import Any

import msgpack

from sunfed.errors import InputError
from sunfed.runtime.predictions import Prediction, all_good

VERSION = 1
MAX_CALL_BYTES = 32 << 20


def predict(socket_path: str | os.PathLike[str], *inputs: Any) -> list[Prediction]:
    """Classify files, files' bytes or arrays with the node's latest model. `socket_path` is `serving.socket`.

    Raises InputError if an input cannot be read, the agent cannot be reached, or it has no model yet.
    """
    call = msgpack.packb([VERSION, [_packed(item) for item in inputs]], default=_packed_array)
    if len(call) > MAX_CALL_BYTES:
        raise InputError(f"these inputs take {len(call)} bytes. Send at most {MAX_CALL_BYTES} in one call")
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as stream:
            connection.connect(os.fspath(socket_path))
            connection.sendall(call)
            answers = list(msgpack.Unpacker(stream))
    except OSError as error:
        raise InputError(
            f"{socket_path}: {error.strerror or error}. Start the agent with this as serving.socket, "
            "and put this user in the agent's group"
        ) from error
    ending = answers.pop() if answers else []
    if ending is not None:
        raise InputError(f"{socket_path}: {ending if isinstance(ending, str) else 'the agent stopped. Try again'}")
    names = {f"input {at}": os.fspath(item) for at, item in enumerate(inputs) if isinstance(item, str | os.PathLike)}
    return all_good(Prediction(names.get(source, source), *rest) for source, *rest in answers)


def _packed(item: Any) -> Any:
    if hasattr(item, "dtype") and hasattr(item, "tobytes"):
        return {"dtype": str(item.dtype), "shape": item.shape, "data": item.tobytes()}
    if not isinstance(item, str | os.PathLike):
        return item
    try:
        with Path(item).open("rb") as file:  # here, since the agent may not be allowed to
            return file.read(MAX_CALL_BYTES + 1)
    except OSError as error:
        raise InputError(f"{item}: {error.strerror}. Give a file that you can read") from error


def _packed_array(item: Any) -> Any:
    if not hasattr(item, "tolist"):
        raise InputError(f"a {type(item).__name__} cannot be classified. Give a path, a file's bytes or an array")
    return item.tolist()
