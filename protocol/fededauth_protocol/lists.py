"""The two signed, numbered and expiring lists: who belongs, and which tags no longer count."""

from pathlib import Path
from typing import ClassVar, TypeVar

import msgspec

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json
from fededauth_protocol.identity import Identity
from fededauth_protocol.names import AUTHENTICATOR, OPERATOR, RESERVED, Name
from fededauth_protocol.signed import Document, Signed
from fededauth_protocol.trust import Trust

MAX_BULLETIN_BYTES = 16 << 20


class List(Document, frozen=True):
    TITLE: ClassVar[str]
    FILE: ClassVar[str]
    SIGNER: ClassVar[str]
    REMEDY: ClassVar[str]

    federation: Name
    serial: int
    issued: float
    expires: float


class Member(msgspec.Struct, frozen=True):
    identity: Identity
    certificates: tuple[str, ...] = ()
    """The serial numbers of its TLS certificates."""
    expires: float | None = None
    """Its newest one."""


class Revocation(msgspec.Struct, frozen=True):
    reason: str
    time: float
    roll_back: bool = False
    """Whether the coordinator is to go back to a model from before the site's first update."""


class Roster(List, frozen=True, tag="roster/1"):
    TITLE: ClassVar = "roster"
    FILE: ClassVar = "roster.json"
    SIGNER: ClassVar = OPERATOR
    REMEDY: ClassVar = "The operator must run: fededauth federation publish"

    members: tuple[Member, ...]
    revoked: dict[Name, Revocation]
    crl: str
    """For the broker: the TLS certificates that no longer count, as PEM."""

    @property
    def sites(self) -> dict[str, Identity]:
        """Revoked ones too, so that they can be told."""
        identities = (member.identity for member in self.members)
        return {one.name: one for one in identities if one.name not in RESERVED}


class TagList(List, frozen=True, tag="tag-list/1"):
    TITLE: ClassVar = "tag list"
    FILE: ClassVar = "tag-list.json"
    SIGNER: ClassVar = AUTHENTICATOR
    REMEDY: ClassVar = "The authenticator must be running, and connected to the broker"

    revoked: dict[Name, int]
    """A site's tags up to this serial are revoked."""
    head: Signed
    """Of the authenticator's audit log."""


L = TypeVar("L", bound=List)


class Bulletin(msgspec.Struct, frozen=True, tag="bulletin/1", tag_field="file"):
    """A list as it is stored and sent, with what a reader needs to learn its signer's key."""

    signer: Name
    amendments: tuple[Signed, ...]
    signed: Signed

    def verify(self, trust: Trust, kind: type[L]) -> L:
        found = self.signed.verify(trust.roles[kind.SIGNER], kind)
        if found.federation != trust.federation:
            raise PeerError(f"of {found.federation}, not of {trust.federation}")
        return found


def read_list(folder: Path, trust: Trust, kind: type[L]) -> L:
    """For a reader with no keys of its own."""
    bulletin = read_json(folder / kind.FILE, Bulletin)
    try:
        return bulletin.verify(trust.following(bulletin.amendments), kind)
    except PeerError as error:
        raise InputError(f"{folder / kind.FILE} is {error}.") from None
