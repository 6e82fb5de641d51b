"""Blobs are encrypted once, under a fresh key, and padded to whole chunks to blur their size."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import CHUNK_BYTES, Blob, Chunk
from fededauth_protocol.names import digest_of

_NONCE = bytes(12)  # Safe because each key encrypts exactly one blob.
_GCM_TAG_BYTES = 16


def chunk_count(size: int) -> int:
    return -(-(size + _GCM_TAG_BYTES) // CHUNK_BYTES)


class Offer:
    """The sender's side of a transfer."""

    def __init__(self, data: bytes) -> None:
        key = AESGCM.generate_key(256)
        self._blob = Blob(secrets.token_bytes(16), len(data), digest_of(data), key)
        padded = data.ljust(chunk_count(len(data)) * CHUNK_BYTES - _GCM_TAG_BYTES, b"\0")
        self._ciphertext = AESGCM(key).encrypt(_NONCE, padded, self._blob.id)
        self.id = self._blob.id
        self.digest = self._blob.digest
        self.chunks = chunk_count(len(data))
        self.recipients: set[str] = set()
        """Those who may pull it."""

    def to(self, recipient: str) -> Blob:
        self.recipients.add(recipient)
        return self._blob

    def chunk(self, index: int) -> Chunk:
        return Chunk(
            self.id, index, self._ciphertext[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
        )


def decrypt(blob: Blob, ciphertext: bytes) -> bytes:
    try:
        data = AESGCM(blob.key).decrypt(_NONCE, ciphertext, blob.id)[: blob.size]
    except InvalidTag:
        raise PeerError("the blob does not decrypt with its key") from None
    if digest_of(data) != blob.digest:
        raise PeerError("the blob does not match its digest")
    return data
