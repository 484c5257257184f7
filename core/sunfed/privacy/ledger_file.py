"""A private node's ledger on disk, and the mark beside its key by which a lost or older ledger is known.

The ledger is in no backup of the state, since going back to one would let samples pay twice.
"""

import logging
from contextlib import suppress
from pathlib import Path

from sunfed.errors import InputError
from sunfed.privacy.ledger import Ledger
from sunfed.records import digest_of
from sunfed.storage.blobs import write_atomically
from sunfed.tensors import codec

logger = logging.getLogger(__name__)

FILE_NAME, MARKS = "privacy.ledger", "privacy-marks"
DIGEST_CHARS = 64


class LedgerFile:
    def __init__(self, state_dir: Path, key_file: Path | None) -> None:
        """A fleet without keys has its marks beside the state folder."""
        self.path = state_dir / FILE_NAME
        identity = key_file.read_bytes() if key_file else state_dir.name.encode()
        self._mark = (key_file or state_dir).parent / MARKS / digest_of(identity)[:16]

    def load(self) -> Ledger | None:
        """None if it is lost, damaged or older than it has been."""
        try:
            marked = self._mark.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            marked = b"0"
        ledger = None
        try:
            data = self.path.read_bytes()
            if digest_of(data[DIGEST_CHARS:]).encode() == data[:DIGEST_CHARS]:
                ledger = Ledger.unpack(codec.decode(data[DIGEST_CHARS:]))
        except FileNotFoundError:
            ledger = Ledger()
        if not (ledger and marked.isdigit() and ledger.accounts.serial >= int(marked)):
            logger.error("%s is lost, damaged or older than %s says. The budget counts as spent", self.path, self._mark)
            return None
        if ledger.accounts.serial > int(marked):  # the power failed between the two writes, or the key is new
            self._set_mark(ledger)
        return ledger

    def save(self, ledger: Ledger) -> None:
        """Call it before anything that was paid for leaves the worker."""
        data = codec.encode(ledger.pack(), compress=False)
        write_atomically(self.path, digest_of(data).encode() + data)
        self._set_mark(ledger)

    def _set_mark(self, ledger: Ledger) -> None:
        try:
            with suppress(FileExistsError):
                self._mark.parent.mkdir()
            write_atomically(self._mark, str(ledger.accounts.serial).encode())
        except OSError as error:
            raise InputError(
                f"privacy.epsilon is set, and {self._mark.parent} cannot be written: {error.strerror}. "
                "Make that folder, and let the agent's user write to it"
            ) from error
