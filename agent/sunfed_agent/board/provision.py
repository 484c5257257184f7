"""Gives an installed board its identity. It runs as root at every boot, since a flashed image holds no key."""

import logging
import os
import tempfile
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from sunfed import keys
from sunfed.config.loader import read_toml, validate
from sunfed.errors import InputError
from sunfed.storage.blobs import write_atomically
from sunfed_agent.board.suspend import board_serial
from sunfed_agent.settings import AgentSettings

logger = logging.getLogger(__name__)

REQUEST_FILE, SERIAL_FILE = "node.csr", "board-serial"


def check_identity(name: str, ca_file: Path, cert_file: Path, key_file: Path) -> x509.Certificate:
    """Return the certificate, if the three files and the name belong together."""
    certificate = keys.read_certificate(cert_file)
    if not keys.is_issued_by(certificate, keys.read_certificate(ca_file)):
        raise InputError(f"{cert_file} was not issued by {ca_file}. Take both from one enrolled folder.")
    if keys.fingerprint(certificate.public_key()) != keys.fingerprint(keys.read_key(key_file).public_key()):
        raise InputError(f"{cert_file} is not for the key {key_file}. Bring the folder enrolled for this board.")
    if (names := keys.names_in(certificate)) != [name]:
        # The broker would drop every message without a word.
        raise InputError(f"{cert_file} is for {names!r}, but name = {name!r}. Set the name that was enrolled.")
    return certificate


class Board:
    def __init__(self, root: Path = Path("/")) -> None:
        self._folder, self._home, self._left = root / "etc/sunfed", root / "var/lib/sunfed", root / "boot/sunfed"
        self.config, self.request = self._folder / keys.AGENT_FILE, self._folder / REQUEST_FILE
        self._key, self._certificate = self._folder / keys.KEY_FILE, self._folder / keys.CERT_FILE
        self._serial = board_serial(root)
        if not (self._folder.is_dir() and self._home.is_dir()):
            raise InputError(f"There is no {self._folder}. Install first: sudo python3 systemd/install.py")
        if not os.access(self._folder, os.W_OK):
            raise InputError(f"{self._folder} is not writable. Run this with sudo.")

    def boot(self) -> None:
        """Have a key that is this board's alone, and adopt a folder that was left on the card."""
        stamp = self._folder / SERIAL_FILE
        stamped = stamp.read_text() if stamp.exists() else ""
        if self._serial and self._serial != stamped:
            if stamped:
                logger.warning("This card was set up in board %s, so board %s makes its own key", stamped, self._serial)
                self._set_state_aside()
                self._forget()
            write_atomically(stamp, self._serial.encode())
        if not self._key.exists():
            self._keep(keys.new_key())
        self._key.chmod(0o600)  # it may have been copied in by hand
        self._hand_over(self._key)
        if (self._left / keys.AGENT_FILE).exists():
            self.adopt(self._left)
            for name in (keys.KEY_FILE, keys.AGENT_FILE, keys.CERT_FILE, keys.CA_FILE):
                (self._left / name).unlink(missing_ok=True)

    def renew(self) -> None:
        """Give up the identity, for one that must be enrolled afresh."""
        self._forget()
        self._keep(keys.new_key())

    def adopt(self, folder: Path) -> None:
        """Take a folder from `sunfed enroll`, with or without a key. Nothing changes unless all of it is right."""
        source = folder / keys.AGENT_FILE
        table = read_toml(source)
        try:
            settings = validate(AgentSettings, table, self.config)
        except InputError as error:
            raise InputError(f"{source} would not work as {error}") from error
        key_file = folder / keys.KEY_FILE if (folder / keys.KEY_FILE).exists() else self._key
        certificate = check_identity(settings.name, folder / keys.CA_FILE, folder / keys.CERT_FILE, key_file)
        if (
            self.config.exists()
            and self._certificate.exists()
            and keys.read_certificate(self._certificate) != certificate
        ):
            raise InputError(
                f"This board is enrolled already, and {folder} is for another node. "
                "To give its identity up, run `sudo sunfed provision --new-key` first."
            )
        self._keep(keys.read_key(key_file))
        write_atomically(self._certificate, certificate.public_bytes(keys.PEM))
        write_atomically(self._folder / keys.CA_FILE, keys.read_pem(folder / keys.CA_FILE))
        if self.config.exists():
            write_atomically(self.config.with_suffix(".old"), self.config.read_bytes())
        write_atomically(self.config, source.read_bytes())  # last, since the agent starts only once it is there

    def _keep(self, key: keys.Key) -> None:
        request = x509.CertificateSigningRequestBuilder().subject_name(keys.subject(self._serial[:64] or "board"))
        write_atomically(self.request, request.sign(key, hashes.SHA256()).public_bytes(keys.PEM))
        keys.write_key(self._key, key)
        self._hand_over(self._key)

    def _forget(self) -> None:
        if self.config.exists():
            self.config.replace(self.config.with_suffix(".old"))
        for path in (self._certificate, self._key):
            path.unlink(missing_ok=True)

    def _set_state_aside(self) -> None:
        """It tells of another battery, whose charge this board must not believe."""
        state = self._home / "state"
        if state.exists():
            state.replace(tempfile.mkdtemp(prefix="state-of-another-board-", dir=self._home))
        state.mkdir(mode=0o750)
        self._hand_over(state)

    def _hand_over(self, path: Path) -> None:
        agent = self._home.stat()
        os.chown(path, agent.st_uid, agent.st_gid, follow_symlinks=False)
