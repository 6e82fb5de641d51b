"""The signed wrapping of every MQTT message.

    topic    fededauth/<federation>/<recipient>/<sender>
    payload  version (1 byte) | epoch (4) | kind (1) | signature (64) | body

The signature covers the topic, the header and the SHA-256 of the body. The sender is in the topic
so that nothing has to be parsed before it is verified.

A notice brings a peer that is an epoch behind up to date. Such a peer may not know the sender's
key, so a notice is an amendment as the operator signed it: its signature, and its text as the body.
"""

import hashlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from fededauth_protocol.errors import PeerError
from fededauth_protocol.identity import Identity, Keys
from fededauth_protocol.messages import Letter, Transfer
from fededauth_protocol.signed import Signed
from fededauth_protocol.trust import Trust

VERSION = 1
MAX_PACKET_BYTES = 128_000
"""A whole MQTT packet stays under this, the smallest limit among common brokers."""
MAX_PAYLOAD_BYTES = MAX_PACKET_BYTES - 1000

_HEADER = struct.Struct("!BIB")
_TRANSFER_KIND, _LETTER_KIND, _NOTICE_KIND = range(3)
_BODY_START = _HEADER.size + 64
_PADDING = 2048  # Letters grow in these steps, so that a tag and a refusal look alike.
_LETTER = msgspec.json.Decoder(Letter)
_TRANSFER: msgspec.msgpack.Decoder[Transfer] = msgspec.msgpack.Decoder(Transfer)


class OtherEpochError(PeerError):
    def __init__(self, sender: str, epoch: int) -> None:
        super().__init__("message from another epoch")
        self.sender, self.epoch = sender, epoch


@dataclass(frozen=True)
class Envelopes:
    """One party's means to write to its peers, and to read what they wrote."""

    keys: Keys
    trust: Trust
    peers: Mapping[str, Identity]

    def inbox(self, sender: str = "+") -> str:
        return self._topic(self.keys.name, sender)

    def outbox(self, recipient: str = "+") -> str:
        return self._topic(recipient, self.keys.name)

    def wrap(self, recipient: str, message: Letter | Transfer) -> tuple[str, bytes]:
        if recipient not in self.peers:
            raise PeerError(f"{recipient} is not on the roster")
        topic = self.outbox(recipient)
        kind = _LETTER_KIND if isinstance(message, Letter) else _TRANSFER_KIND
        header = _HEADER.pack(VERSION, self.trust.epoch, kind)
        context = _context(topic, header)
        if isinstance(message, Letter):
            text = msgspec.json.encode(message)
            body = self.peers[recipient].seal(text + b" " * (-len(text) % _PADDING), context)
        else:
            body = msgspec.msgpack.encode(message)
        if _BODY_START + len(body) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"a message of {len(body)} bytes must travel as a blob")
        return topic, header + self.keys.sign(context + hashlib.sha256(body).digest()) + body

    def notice(self, recipient: str, epoch: int) -> tuple[str, bytes]:
        """The amendment that ends `epoch`."""
        signed, header = (
            self.trust.amendments[epoch - 1],
            _HEADER.pack(VERSION, epoch, _NOTICE_KIND),
        )
        return self.outbox(recipient), header + signed.signature + signed.text.encode()

    def unwrap(self, topic: str, payload: bytes) -> tuple[str, Letter | Transfer | Signed]:
        """Cap the size, verify, then parse. Returns the sender's name and the message.

        A notice comes back as its amendment, which is yet to be verified.
        """
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise PeerError("oversize message")
        if len(payload) < _BODY_START:
            raise PeerError("truncated message")
        sender = topic.rpartition("/")[2]
        if sender not in self.peers or topic != self.inbox(sender):
            raise PeerError("sender is not on the roster")
        version, epoch, kind = _HEADER.unpack_from(payload)
        if version != VERSION:
            raise PeerError("unknown protocol version")
        context, body = _context(topic, payload[: _HEADER.size]), payload[_BODY_START:]
        signature = payload[_HEADER.size : _BODY_START]
        if epoch != self.trust.epoch:
            if kind == _NOTICE_KIND or epoch == 0:
                raise PeerError("notice for another epoch")
            raise OtherEpochError(sender, epoch)
        if kind == _NOTICE_KIND:
            return sender, Signed(body.decode(errors="replace"), signature)
        self.peers[sender].verify(signature, context + hashlib.sha256(body).digest())
        try:
            if kind == _LETTER_KIND:
                return sender, _LETTER.decode(self.keys.unseal(body, context))
            return sender, _TRANSFER.decode(body)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            raise PeerError(f"malformed message from {sender}") from None

    def _topic(self, recipient: str, sender: str) -> str:
        return f"fededauth/{self.trust.federation}/{recipient}/{sender}"


def _context(topic: str, header: bytes) -> bytes:
    return b"fededauth envelope\0" + topic.encode() + b"\0" + header
