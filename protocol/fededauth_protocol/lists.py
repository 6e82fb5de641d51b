"""The signed, numbered and expiring lists: who belongs, and which tags no longer count."""

from pathlib import Path
from typing import ClassVar

import msgspec

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json
from fededauth_protocol.identity import Identity
from fededauth_protocol.names import AUTHENTICATOR, OPERATOR, RESERVED, Name
from fededauth_protocol.signed import Document, Signed
from fededauth_protocol.trust import Trust

MAX_BULLETIN_BYTES = 16 << 20
ROSTER_FILE = "roster.json"
TAG_LIST_STEM = "tag-list"


class List(Document, frozen=True):
    TITLE: ClassVar[str]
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
    REMEDY: ClassVar = "The authenticator must be running, and connected to the broker"

    revoked: dict[Name, int]
    """A site's tags up to this serial are revoked."""
    head: Signed
    """Of the authenticator's audit log."""


def kind_of(signer: str) -> type[List]:
    return Roster if signer == OPERATOR else TagList


def file_of(signer: str) -> str:
    return (
        ROSTER_FILE
        if signer == OPERATOR
        else f"{TAG_LIST_STEM}{signer.removeprefix(AUTHENTICATOR)}.json"
    )


def title_of(signer: str) -> str:
    return kind_of(signer).TITLE if signer in (OPERATOR, AUTHENTICATOR) else f"{signer} tag list"


class Bulletin(msgspec.Struct, frozen=True, tag="bulletin/1", tag_field="file"):
    """A list as it is stored and sent, with what a reader needs to learn its signer's key."""

    signer: Name
    amendments: tuple[Signed, ...]
    signed: Signed

    def verify[L: List](self, trust: Trust, kind: type[L]) -> L:
        if self.signer not in trust.list_signers or kind is not kind_of(self.signer):
            raise PeerError("not a list that its signer keeps")
        found = self.signed.verify(trust.roles[self.signer], kind)
        if found.federation != trust.federation:
            raise PeerError(f"of {found.federation}, not of {trust.federation}")
        if isinstance(found, TagList) and any(
            trust.authenticator_of(site).name != self.signer for site in found.revoked
        ):
            raise PeerError("revoking the tags of another authenticator's site")
        return found


def trust_after(folder: Path, trust: Trust, signer: str) -> Trust:
    """With the amendments that came with the signer's list."""
    try:
        return trust.following(read_json(file := folder / file_of(signer), Bulletin).amendments)
    except PeerError as error:
        raise InputError(f"{file} holds what is {error}.") from None


def read_list[L: List](folder: Path, trust: Trust, kind: type[L], signer: str = OPERATOR) -> L:
    """For a reader with no keys of its own."""
    bulletin = read_json(file := folder / file_of(signer), Bulletin)
    try:
        if bulletin.signer != signer:
            raise PeerError(f"not signed by {signer}")
        return bulletin.verify(trust_after(folder, trust, signer), kind)
    except PeerError as error:
        raise InputError(f"{file} is {error}.") from None
