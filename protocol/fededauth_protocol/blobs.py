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
        self._ciphertext = AESGCM(key).encrypt(_NONCE, data, self._blob.id)
        self._padding = secrets.token_bytes(-len(self._ciphertext) % CHUNK_BYTES)
        self.id = self._blob.id
        self.digest = self._blob.digest
        self.chunks = chunk_count(len(data))
        self.recipients: set[str] = set()
        """Those who may pull it."""

    def to(self, recipient: str) -> Blob:
        self.recipients.add(recipient)
        return self._blob

    def chunk(self, index: int) -> Chunk:
        data = self._ciphertext[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
        return Chunk(self.id, index, data + self._padding if index == self.chunks - 1 else data)


def decrypt(blob: Blob, ciphertext: bytes) -> bytes:
    try:
        unpadded = memoryview(ciphertext)[: blob.size + _GCM_TAG_BYTES]
        data = AESGCM(blob.key).decrypt(_NONCE, unpadded, blob.id)
    except InvalidTag:
        raise PeerError("the blob does not decrypt with its key") from None
    if digest_of(data) != blob.digest:
        raise PeerError("the blob does not match its digest")
    return data
