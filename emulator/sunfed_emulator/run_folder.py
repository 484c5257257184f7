"""The folder of a run or a comparison. sunfed deletes and overwrites there only what it made."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sunfed.errors import InputError
from sunfed.storage.store import FILE_NAME, Store
from sunfed_coordinator.report.outputs import REPORT_FILES, begins_with, not_ours, require_ours, writing_to

SETTINGS, SUMMARY, MODEL, LOCK = "settings.toml", "summary.json", "model.safetensors", ".lock"
BLOBS, CACHE = "blobs", ".sunfed-cache"
EMULATOR = "@emulator"  # the owner of the hardware's snapshot in a run's store
RUN_FILES = REPORT_FILES | {
    SUMMARY: rb'\{\s*"version": \d+,\s*"method": ',
    MODEL: rb'(?s).{8}\{"__metadata__":\{"(version|card|classes)":',
    FILE_NAME: rb"(?s)SQLite format 3\0.*CREATE TABLE state \(owner|SQLite format 3\0.{4080}\Z",  # or not yet filled
}


@contextmanager
def claim(folder: Path, marker: str, files: Mapping[str, bytes]) -> Iterator[None]:
    """Lock a folder that is new, empty or holds `marker`, and in which `files` would replace nothing of a user's."""
    with ExitStack() as held:
        with writing_to(folder):
            if folder.exists() and not (folder / marker).exists() and not _is_empty(folder):
                raise InputError(f"{folder} already holds other files. Give --out a new or empty folder.")
            require_ours(folder, {**files, LOCK: rb"\Z"})
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(folder / LOCK, timeout=0))
            except Timeout as error:
                raise InputError(
                    f"Another run is under way in {folder}. Wait for it, or give another --out."
                ) from error
        yield


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and all(path.name.startswith(".") for path in folder.iterdir())


def holds_run(folder: Path) -> bool:
    """Whether a run has begun here. Its settings alone may be a copy."""
    return any(begins_with(folder / name, RUN_FILES[name]) for name in (FILE_NAME, SUMMARY, "hours.csv"))


def require_own_state(folder: Path) -> None:
    """A run makes its store before its blobs, and commits nothing without a snapshot."""
    if not (folder / FILE_NAME).exists():
        if (folder / BLOBS).exists():
            raise not_ours(folder / BLOBS)
        return
    with closing(Store(folder, read_only=True)) as store:
        if (owners := store.owners()) and EMULATOR not in owners:
            raise InputError(f"{folder} holds a service's state, and no emulated run. Give --out a new folder.")


def cache_folder(folder: Path) -> Path:
    """A run that an earlier release began goes on with its `work/`, which may be a user's too and is never deleted."""
    if not (folder / CACHE).exists() and (folder / FILE_NAME).exists() and (folder / "work").is_dir():
        return folder / "work"
    (folder / CACHE).mkdir(exist_ok=True)
    return folder / CACHE


def discard_run(folder: Path, and_settings: bool, and_folder: bool) -> None:
    """Undo a run that has only just begun."""
    for name in (LOCK, *RUN_FILES, f"{FILE_NAME}-wal", f"{FILE_NAME}-shm"):
        with suppress(OSError):  # Windows keeps the lock's file while it is held
            (folder / name).unlink()
    for name in (BLOBS, CACHE):
        shutil.rmtree(folder / name, ignore_errors=True)
    if and_settings:
        (folder / SETTINGS).unlink(missing_ok=True)
    if and_folder:
        with suppress(OSError):
            folder.rmdir()
