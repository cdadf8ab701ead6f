"""The Noise protocol `Noise_NNpsk0_25519_AESGCM_SHA256` (revision 34), on the primitives of `cryptography`.

Both sides prove that they hold a shared key, and agree on fresh keys that it alone cannot give back. Python's TLS would
do as much, but takes more than twice the time for each byte: it returns to Python for every 16 KB, and copies.

    -> psk, e
    <- e, ee
"""

import hashlib
import itertools

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

NAME = b"Noise_NNpsk0_25519_AESGCM_SHA256"
KEY, TAG = 32, 16  # bytes
MAX_MESSAGE = 65535


class Cipher:
    """One direction of a session. Messages are numbered, so one that is dropped, repeated or moved does not open."""

    def __init__(self, key: bytes) -> None:
        self._aead, self._numbers = AESGCM(key), itertools.count()

    def seal(self, plain: bytes, associated: bytes | None = None) -> bytes:
        return self._aead.encrypt(next(self._numbers).to_bytes(12), plain, associated)

    def seal_into(self, plain: bytes | memoryview, target: memoryview) -> None:
        self._aead.encrypt_into(next(self._numbers).to_bytes(12), plain, None, target)

    def open_into(self, sealed: bytes | memoryview, target: memoryview, associated: bytes | None = None) -> None:
        """After a PermissionError, `target` holds nothing that may be used."""
        try:
            self._aead.decrypt_into(next(self._numbers).to_bytes(12), sealed, associated, target)
        except InvalidTag:
            raise PermissionError("what it sent was changed on the way, or it does not belong to this job") from None


class Handshake:
    """The initiator calls `write` and then `read`, and the responder the reverse. Then both call `split`."""

    def __init__(self, shared_key: bytes, prologue: bytes, is_initiator: bool) -> None:
        self._is_initiator, self._own = is_initiator, X25519PrivateKey.generate()
        self._theirs = b""
        self._chain = self._hash = NAME  # it is as long as a digest, and so is not hashed
        self._mix_hash(prologue)
        self._chain, extra, _ = self._derive(shared_key, 3)
        self._mix_hash(extra)

    def write(self, payload: bytes = b"") -> bytes:
        """A message of `KEY + len(payload) + TAG` bytes."""
        public = self._own.public_key().public_bytes_raw()
        sealed = self._mix_ephemeral(public, is_reply=not self._is_initiator).seal(payload, self._hash)
        self._mix_hash(sealed)
        return public + sealed

    def read(self, message: bytes) -> bytes:
        """Its payload. Raises PermissionError unless it comes from a holder of the key."""
        self._theirs, sealed = message[:KEY], message[KEY:]
        try:
            payload = bytearray(len(sealed) - TAG)
            cipher = self._mix_ephemeral(self._theirs, is_reply=self._is_initiator)
        except ValueError:
            raise PermissionError("it did not prove that it belongs to this job") from None
        cipher.open_into(sealed, memoryview(payload), self._hash)
        self._mix_hash(sealed)
        return bytes(payload)

    def split(self) -> tuple[Cipher, Cipher]:
        """For what this side sends, and for what it receives."""
        first, second = map(Cipher, self._derive(b"", 2))
        return (first, second) if self._is_initiator else (second, first)

    def _mix_ephemeral(self, public: bytes, is_reply: bool) -> Cipher:
        self._mix_hash(public)
        self._chain, key = self._derive(public, 2)
        if is_reply:
            self._chain, key = self._derive(self._own.exchange(X25519PublicKey.from_public_bytes(self._theirs)), 2)
        return Cipher(key)

    def _mix_hash(self, data: bytes) -> None:
        self._hash = hashlib.sha256(self._hash + data).digest()

    def _derive(self, material: bytes, count: int) -> list[bytes]:
        keys = HKDF(SHA256(), count * KEY, salt=self._chain, info=None).derive(material)
        return [keys[start : start + KEY] for start in range(0, len(keys), KEY)]
