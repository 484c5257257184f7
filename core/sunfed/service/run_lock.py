"""Whether a service is running, told by a lock on its state folder that ends with its process.

The service's own lock file will not do: a probe of it could make a starting service take the folder to be in use.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

if sys.platform == "win32":  # where only the emulator is supported

    @contextmanager
    def announced(folder: Path) -> Iterator[None]:
        yield

    def is_running(folder: Path) -> bool:
        return False

else:
    import fcntl

    @contextmanager
    def _locked(folder: Path, how: int) -> Iterator[None]:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, how)
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def announced(folder: Path) -> Iterator[None]:
        with _locked(folder, fcntl.LOCK_EX):
            yield

    def is_running(folder: Path) -> bool:
        try:
            with _locked(folder, fcntl.LOCK_SH | fcntl.LOCK_NB):
                return False
        except BlockingIOError:
            return True
