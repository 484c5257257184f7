"""Private keys, and the names of the files that make up an identity. The running agent never imports this."""

import os
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from sunfed.errors import InputError, PeerError
from sunfed.records import digest_of
from sunfed.storage.blobs import write_atomically

PEM = serialization.Encoding.PEM
Key = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

# A node's folder.
AGENT_FILE, CA_FILE, CERT_FILE, KEY_FILE = "agent.toml", "ca.crt", "node.crt", "node.key"


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def write_key(path: Path, key: Key) -> None:
    """No one but the owner can read the file, not even while it is being written."""
    before = os.umask(0o077)
    try:
        write_atomically(path, key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    finally:
        os.umask(before)


def read_key(path: Path) -> Key:
    try:
        key = serialization.load_pem_private_key(read_pem(path), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Key):
        raise InputError(f"{path} is not a key that sunfed made. Copy the original again.")
    return key


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(read_pem(path))
    except ValueError as error:
        raise InputError(f"{path} is not a PEM certificate. Copy the original again.") from error


def read_pem(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(1 << 16)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path, and that this user may read it.") from error


def subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def names_in(certificate: x509.Certificate) -> list[str | bytes]:
    return [part.value for part in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]


def is_issued_by(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def check_node(der: bytes, authority: x509.Certificate, node: str) -> None:
    """Refuse a certificate that is not this node's. No node can have the broker's name, or the coordinator's."""
    try:
        certificate = x509.load_der_x509_certificate(der)
    except (ValueError, x509.InvalidVersion) as error:
        raise PeerError("its certificate cannot be read") from error
    if not is_issued_by(certificate, authority):
        raise PeerError("its certificate is not from this fleet's authority")
    if (names := names_in(certificate)) != [node]:
        raise PeerError(f"its certificate is for {names!r:.100}")


def fingerprint(key: CertificatePublicKeyTypes) -> str:
    return digest_of(key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo))
