"""A party's keys: Ed25519 to sign, X25519 to receive what is sealed with HPKE (RFC 9180)."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import msgspec
from cryptography.exceptions import (
    InternalError,
    InvalidSignature,
    InvalidTag,
    UnsupportedAlgorithm,
)
from cryptography.hazmat.primitives import hpke, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import write_atomically
from fededauth_protocol.names import Digest, Name, check_name, digest_of

KEYS_FILE = "keys.pem"
NEXT_KEYS_FILE = "next-keys.pem"
_PEM_START = b"-----BEGIN"
_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)

PublicKey = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class Identity(msgspec.Struct, frozen=True):
    """The public half of a party's keys."""

    name: Name
    signing_key: PublicKey
    sealing_key: PublicKey

    @property
    def fingerprint(self) -> Digest:
        return digest_of(self.signing_key + self.sealing_key)

    def verify(self, signature: bytes, data: bytes) -> None:
        try:
            Ed25519PublicKey.from_public_bytes(self.signing_key).verify(signature, data)
        except InvalidSignature:
            raise PeerError(f"not signed by {self.name}") from None

    def seal(self, plaintext: bytes, context: bytes) -> bytes:
        try:
            return _HPKE.encrypt(
                plaintext, X25519PublicKey.from_public_bytes(self.sealing_key), context
            )
        except ValueError:
            raise PeerError(f"{self.name} has an unusable sealing key") from None


def private_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@dataclass(frozen=True, repr=False)
class Keys:
    """The private half. It is made where it is used and never leaves its state folder."""

    name: str
    signing: Ed25519PrivateKey
    sealing: X25519PrivateKey

    @classmethod
    def generate(cls, name: str) -> Self:
        return cls(check_name(name), Ed25519PrivateKey.generate(), X25519PrivateKey.generate())

    @classmethod
    def create(cls, folder: Path, name: str, file: str = KEYS_FILE) -> Self:
        """Make and store keys. Keys that the folder already holds are kept, never replaced."""
        if (folder / file).exists():
            keys = cls.load(folder, file)
            if keys.name != name:
                raise InputError(f"{folder} already holds the keys of {keys.name}.")
            return keys
        keys = cls.generate(name)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        text = f"Name: {name}\n".encode() + private_pem(keys.signing) + private_pem(keys.sealing)
        write_atomically(folder / file, text, private=True)
        return keys

    @classmethod
    def load(cls, folder: Path, file: str = KEYS_FILE) -> Self:
        if not (folder / file).exists():
            raise InputError(f"{folder} holds no keys. Make them with: fededauth enrol request")
        try:
            return cls.parse((folder / file).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the keys in {folder / file}: {error}") from error

    @classmethod
    def parse(cls, data: bytes) -> Self:
        title, *blocks = data.split(_PEM_START)
        try:
            signing, sealing = (
                serialization.load_pem_private_key(_PEM_START + block, None) for block in blocks
            )
        except (TypeError, UnsupportedAlgorithm, InternalError) as error:
            raise ValueError(error) from error
        if not (isinstance(signing, Ed25519PrivateKey) and isinstance(sealing, X25519PrivateKey)):
            raise ValueError("they are not an Ed25519 and an X25519 key")
        return cls(check_name(title.decode().removeprefix("Name:").strip()), signing, sealing)

    @classmethod
    def promote(cls, folder: Path, identity: Identity) -> bool:
        """Put the next keys into use, if they are this identity's."""
        waiting = folder / NEXT_KEYS_FILE
        with suppress(FileNotFoundError):  # Another process may be doing the same.
            if cls.parse(waiting.read_bytes()).identity == identity:
                waiting.replace(folder / KEYS_FILE)
        return cls.load(folder).identity == identity

    @property
    def identity(self) -> Identity:
        return Identity(
            self.name,
            self.signing.public_key().public_bytes_raw(),
            self.sealing.public_key().public_bytes_raw(),
        )

    def sign(self, data: bytes) -> bytes:
        return self.signing.sign(data)

    def unseal(self, ciphertext: bytes, context: bytes) -> bytes:
        try:
            return _HPKE.decrypt(ciphertext, self.sealing, context)
        except InvalidTag, ValueError:
            raise PeerError(f"not sealed to {self.name}") from None
