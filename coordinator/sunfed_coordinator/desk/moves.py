"""Moves a file so that nothing is overwritten or lost, whatever another program does to the folders meanwhile."""

import ctypes
import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

_AT_FDCWD, _RENAME_NOREPLACE = -100, 1
_renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if sys.platform == "linux" else None


def move(source: Path, folder: Path, name: str) -> Path:
    """Return the new path, whose name is numbered if `name` was taken."""
    try:
        return _rename_to_free(source, folder / name)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    draft = folder / f".moving.{os.getpid()}"  # the folder is on another disk
    try:
        with source.open("rb") as original, draft.open("wb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fsync(copy.fileno())
        path = _rename_to_free(draft, folder / name)
    finally:
        draft.unlink(missing_ok=True)
    os.sync()  # or a power cut could keep the deletion on one disk, and lose the name on the other
    source.unlink(missing_ok=True)
    return path


def _rename_to_free(source: Path, wanted: Path) -> Path:
    path, numbers = wanted, itertools.count(2)
    while True:
        try:
            _rename(source, path)
            return path
        except FileExistsError:
            path = wanted.with_stem(f"{wanted.stem} ({next(numbers)})")


def _rename(source: Path, path: Path) -> None:
    """Python's own replaces a file that is there. Linux can refuse that in the same step, on most file systems."""
    if _renameat2 and not _renameat2(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(path), _RENAME_NOREPLACE):
        return
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    source.rename(path)  # or it raises what stood in the way above
