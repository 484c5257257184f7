"""A TLS 1.3 handshake in memory, after which the coordinator sends the session's keys through it.

The node is the TLS server. Both certificates are for clients only, so OpenSSL can check just the client's, and the
other is checked with `cryptography`. That falls to the coordinator, since it would add 10 MB to an idle agent.
"""

import secrets
import ssl
from contextlib import suppress
from typing import NamedTuple

from sunfed.errors import PeerError
from sunfed.protocol.messages import COORDINATOR
from sunfed.sealing.session import KEY_BYTES, Session


class Identity(NamedTuple):
    fleet: str
    ca_file: str
    cert_file: str
    key_file: str

    def context(self, is_node: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_node else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.options &= ~ssl.OP_ENABLE_MIDDLEBOX_COMPAT
        context.set_ecdh_curve("prime256v1")  # with one choice, no two builds of OpenSSL need a further round trip
        context.load_cert_chain(self.cert_file, self.key_file, password="")
        if is_node:
            context.load_verify_locations(self.ca_file)
            context.verify_mode, context.num_tickets = ssl.CERT_REQUIRED, 0
        else:  # OpenSSL still checks that the node holds the key of the certificate that it shows
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


class _Handshake:
    """It is of no more use once it has raised PeerError."""

    def __init__(self, context: ssl.SSLContext, fleet: str, node: str, is_node: bool) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_node)
        # Sent with the keys, since two trials may share an authority and its certificates.
        self._purpose = f"sunfed session {fleet}/{node}".encode()

    def _begin(self, records: bytes) -> bytes:
        self._incoming.write(records)
        try:
            with suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
        except ssl.SSLError as error:
            raise PeerError(str(error)) from error
        if not (flight := self._outgoing.read()):
            raise PeerError("it is cut short")
        return flight


class NodeHandshake(_Handshake):
    def __init__(self, context: ssl.SSLContext, fleet: str, node: str, client_hello: bytes) -> None:
        super().__init__(context, fleet, node, is_node=True)
        self.client_hello, self.server_flight = client_hello, self._begin(client_hello)

    def finish(self, client_flight: bytes) -> Session:
        self._incoming.write(client_flight)
        try:
            self._tls.do_handshake()
            grant = self._tls.read()
        except ssl.SSLError as error:
            raise PeerError(str(error)) from error
        subject = (self._tls.getpeercert() or {}).get("subject", ())
        if (names := [part[1] for parts in subject for part in parts if part[0] == "commonName"]) != [COORDINATOR]:
            raise PeerError(f"its certificate is for {names!r:.100}")
        up, down, purpose = grant[:KEY_BYTES], grant[KEY_BYTES : 2 * KEY_BYTES], grant[2 * KEY_BYTES :]
        if purpose != self._purpose:
            raise PeerError(f"its keys are for {purpose!r:.200}")
        return Session(up, down)


class CoordinatorHandshake(_Handshake):
    def __init__(self, context: ssl.SSLContext, fleet: str, node: str) -> None:
        super().__init__(context, fleet, node, is_node=False)
        self.client_hello = self._begin(b"")

    def read_certificate(self, server_flight: bytes) -> bytes:
        """The peer holds its key. The caller must check whose it is, before `grant`."""
        self._incoming.write(server_flight)
        try:
            self._tls.do_handshake()
        except ssl.SSLError as error:
            raise PeerError(str(error)) from error
        return self._tls.getpeercert(binary_form=True) or b""

    def grant(self) -> tuple[Session, bytes]:
        """A new session, and the flight that gives the peer its keys."""
        up, down = secrets.token_bytes(KEY_BYTES), secrets.token_bytes(KEY_BYTES)
        self._tls.write(up + down + self._purpose)
        return Session(down, up), self._outgoing.read()
