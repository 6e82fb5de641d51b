"""Documents that anyone can check offline: rosters, tags, refusals and releases."""

import msgspec

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.identity import Identity, Keys


class Document(msgspec.Struct, frozen=True, kw_only=True, tag_field="document"):
    """Its `document` field names its type and version, so that one cannot pass for another."""


class Signed(msgspec.Struct, frozen=True):
    """A document's exact JSON text, and a signature on that text."""

    text: str
    signature: bytes

    def verify[D: Document](self, signer: Identity, kind: type[D]) -> D:
        signer.verify(self.signature, _signed_bytes(self.text))
        try:
            return msgspec.json.decode(self.text, type=kind)
        except (msgspec.DecodeError, RecursionError, InputError) as error:
            raise PeerError(f"not a {kind.__name__.lower()}: {error}") from None


def sign(keys: Keys, document: Document) -> Signed:
    text = msgspec.json.encode(document).decode()
    return Signed(text, keys.sign(_signed_bytes(text)))


def _signed_bytes(text: str) -> bytes:
    return b"fededauth document\0" + text.encode()
