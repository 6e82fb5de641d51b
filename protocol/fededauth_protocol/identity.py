"""A party's keys: Ed25519 to sign, X25519 to receive what is sealed with HPKE (RFC 9180)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import msgspec
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json, write_atomically, write_json
from fededauth_protocol.names import Digest, Name, check_name, digest_of

IDENTITY_FILE = "identity.json"
_KEY_FILES = ("signing.pem", "sealing.pem")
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
    def create(cls, folder: Path, name: str) -> Self:
        """Make and store keys. Keys that the folder already holds are kept, never replaced."""
        if (folder / IDENTITY_FILE).exists():
            keys = cls.load(folder)
            if keys.name != name:
                raise InputError(f"{folder} already holds the keys of {keys.name}.")
            return keys
        keys = cls.generate(name)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        private: list[Ed25519PrivateKey | X25519PrivateKey] = [keys.signing, keys.sealing]
        for file, key in zip(_KEY_FILES, private, strict=True):
            pem = key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
            write_atomically(folder / file, pem, private=True)
        write_json(folder / IDENTITY_FILE, keys.identity)
        return keys

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / IDENTITY_FILE).exists():
            raise InputError(f"{folder} holds no keys. Make them with: fededauth keys create")
        name = read_json(folder / IDENTITY_FILE, Identity).name
        try:
            signing, sealing = (
                serialization.load_pem_private_key((folder / file).read_bytes(), None)
                for file in _KEY_FILES
            )
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read the private keys in {folder}: {error}") from error
        if not (isinstance(signing, Ed25519PrivateKey) and isinstance(sealing, X25519PrivateKey)):
            raise InputError(f"The private keys in {folder} are not Ed25519 and X25519 keys.")
        return cls(name, signing, sealing)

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
        except (InvalidTag, ValueError):
            raise PeerError(f"not sealed to {self.name}") from None
