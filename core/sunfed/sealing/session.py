"""One handshake's keys in use: ChaCha20-Poly1305 (RFC 8439), with a key for each direction and a counter as nonce."""

from nacl import bindings
from nacl.exceptions import CryptoError

from sunfed.errors import PeerError
from sunfed.protocol.frames import COUNTER_BYTES, ENVELOPE_BYTES, HEADER_BYTES, Frame

KEY_BYTES = bindings.crypto_aead_chacha20poly1305_ietf_KEYBYTES
NONCE_BYTES = bindings.crypto_aead_chacha20poly1305_ietf_NPUBBYTES
MAX_MESSAGES = 1 << 8 * COUNTER_BYTES
_CLEAR_BYTES = HEADER_BYTES + COUNTER_BYTES


class Session:
    def __init__(self, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending_key, self._receiving_key = sending_key, receiving_key
        self._sent, self._newest = 0, -1

    @property
    def is_spent(self) -> bool:
        return self._sent >= MAX_MESSAGES

    def seal(self, payload: bytes) -> bytes:
        clear = Frame.DATA.pack(self._sent.to_bytes(COUNTER_BYTES, "big"))
        self._sent += 1
        return clear + bindings.crypto_aead_chacha20poly1305_ietf_encrypt(
            payload, clear, _nonce(clear), self._sending_key
        )

    def open(self, frame: bytes) -> bytes | None:
        """None for a copy, and for a message that a later one has overtaken: read now, it could undo that one."""
        if len(frame) < ENVELOPE_BYTES:
            raise PeerError("it is cut short")
        clear = frame[:_CLEAR_BYTES]
        try:
            payload = bindings.crypto_aead_chacha20poly1305_ietf_decrypt(
                frame[_CLEAR_BYTES:], clear, _nonce(clear), self._receiving_key
            )
        except CryptoError as error:
            raise PeerError("it is altered, or of another session") from error
        if (counter := int.from_bytes(clear[HEADER_BYTES:], "big")) <= self._newest:
            return None
        self._newest = counter
        return payload


def _nonce(clear: bytes) -> bytes:
    return clear[HEADER_BYTES:].rjust(NONCE_BYTES, b"\0")
