"""The fleet's certificate authority.

Nothing that it signs depends on the date. A board without a clock battery boots in 1970, and nobody can climb a pole
to renew a certificate; an expired revocation list would even lock out the whole fleet. Access ends by revocation.
"""

import ipaddress
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from sunfed import keys
from sunfed.errors import InputError
from sunfed.storage.blobs import write_atomically

BEGINNING = datetime(1970, 1, 1, tzinfo=timezone.utc)
NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)  # RFC 5280, 4.1.2.5: "no well-defined expiration"
KEY_FILE = "ca.key"


@dataclass(frozen=True)
class Authority:
    key: keys.Key
    certificate: x509.Certificate

    @classmethod
    def create(cls, folder: Path) -> "Authority":
        key, name = keys.new_key(), keys.subject(f"sunfed authority {secrets.token_hex(4)}")
        draft = _draft(name, key.public_key(), name, key, is_authority=True)
        authority = cls(key, draft.sign(key, hashes.SHA256()))
        keys.write_key(folder / KEY_FILE, key)
        authority.introduce(folder)
        return authority

    @classmethod
    def load(cls, folder: Path) -> "Authority":
        return cls(keys.read_key(folder / KEY_FILE), keys.read_certificate(folder / keys.CA_FILE))

    def introduce(self, folder: Path) -> None:
        """Give a folder the certificate by which it recognises the fleet."""
        write_atomically(folder / keys.CA_FILE, self.certificate.public_bytes(keys.PEM))

    def issue(self, path: Path, name: str, key: keys.PublicKey, hosts: Sequence[str] = ()) -> int:
        """Write a certificate and return its serial. Only one with `hosts` can serve, so no node can pose as broker."""
        draft = _draft(keys.subject(name), key, self.certificate.subject, self.key, is_authority=False)
        purpose = x509.ExtendedKeyUsageOID.SERVER_AUTH if hosts else x509.ExtendedKeyUsageOID.CLIENT_AUTH
        draft = draft.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        if hosts:
            draft = draft.add_extension(x509.SubjectAlternativeName(map(_host_name, hosts)), critical=False)
        certificate = draft.sign(self.key, hashes.SHA256())
        write_atomically(path, certificate.public_bytes(keys.PEM))
        return certificate.serial_number

    def revocation_list(self, serials: Iterable[int]) -> bytes:
        draft = x509.CertificateRevocationListBuilder().issuer_name(self.certificate.subject)
        draft = draft.last_update(BEGINNING).next_update(NEVER)
        for serial in serials:
            entry = x509.RevokedCertificateBuilder().serial_number(serial).revocation_date(BEGINNING)
            draft = draft.add_revoked_certificate(entry.build())
        return draft.sign(self.key, hashes.SHA256()).public_bytes(keys.PEM)


def read_request(path: Path) -> keys.PublicKey:
    """Take the key from a signing request, and nothing else: its name and extensions are only its sender's wishes."""
    try:
        request = x509.load_pem_x509_csr(keys.read_pem(path))
        key = request.public_key() if request.is_signature_valid else None
    except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm):
        key = None
    if not (isinstance(key, keys.PublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise InputError(f"{path} is not an intact signing request for a P-256 key. Copy the board's node.csr again.")
    return key


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _draft(
    name: x509.Name, key: keys.PublicKey, issuer: x509.Name, signer: keys.Key, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(BEGINNING)
        .not_valid_after(NEVER)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
