"""What the audit logs record."""

import msgspec

from fededauth_protocol.names import Digest
from fededauth_protocol.signed import Signed


class Happening(msgspec.Struct, frozen=True, tag=True):
    pass


class Restored(Happening, frozen=True):
    """Whatever was logged after the backup is lost."""

    backup: float


# An authenticator's.


class TermsSet(Happening, frozen=True):
    encoder: Digest
    golden_set: Digest
    policy: Digest


class Decided(Happening, frozen=True):
    site: str
    verdict: str
    document: Signed


class Approved(Happening, frozen=True):
    approval: Signed


class TagsRevoked(Happening, frozen=True):
    site: str
    up_to: int
    by: str
    reason: str


class TagListIssued(Happening, frozen=True):
    serial: int
    revoked: dict[str, int]


# The coordinator's.


class RosterTaken(Happening, frozen=True):
    serial: int
    expires: float
    digest: Digest
    revoked: tuple[str, ...]


class TagListTaken(Happening, frozen=True):
    tag_list: Signed
    signer: str


class TagShown(Happening, frozen=True):
    tag: Signed
    site: str


class Counted(msgspec.Struct, frozen=True):
    site: str
    tag: int
    delta: Digest


class RoundClosed(Happening, frozen=True):
    round: int
    checkpoint: Digest
    updates: tuple[Counted, ...]


class LeftOut(Happening, frozen=True):
    round: int
    site: str
    reason: str
    suspended: bool


class Reinstated(Happening, frozen=True):
    site: str
    by: str
    reason: str


class Released(Happening, frozen=True):
    round: int
    model: Digest


class NotReleased(Happening, frozen=True):
    round: int
    reason: str


class Retracted(Happening, frozen=True):
    round: int
    sites: tuple[str, ...]


class RolledBack(Happening, frozen=True):
    site: str
    to_round: int


Event = (
    Restored
    | TermsSet
    | Decided
    | Approved
    | TagsRevoked
    | TagListIssued
    | RosterTaken
    | TagListTaken
    | TagShown
    | RoundClosed
    | LeftOut
    | Reinstated
    | Released
    | NotReleased
    | Retracted
    | RolledBack
)
