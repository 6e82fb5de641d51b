"""The keys that every party pins, and the signed steps by which they change."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, Self

import msgspec
from msgspec.structs import replace

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.identity import Identity, Keys
from fededauth_protocol.names import AUTHENTICATORS, COORDINATOR, OPERATOR, Digest, Name
from fededauth_protocol.signed import Document, Signed, sign
from fededauth_protocol.subject import DEFAULT_CLASSES, DEFAULT_IMAGE_SIZE, ImageSize, Subject

TRUST_FILE = "trust.json"


class Consent(Document, frozen=True, tag="consent/1"):
    """Signed with the new key, so that nobody can make itself a party's past."""

    predecessor: Digest


class Handover(Document, frozen=True, tag="handover/1"):
    """Signed with a party's old key. Without one, not even the operator can replace a role."""

    successor: Identity
    consent: Signed


def hand_over(old: Keys, new: Keys) -> Signed:
    consent = sign(new, Consent(predecessor=old.identity.fingerprint))
    return sign(old, Handover(successor=new.identity, consent=consent))


def successor_of(old: Identity, signed: Signed) -> Identity:
    handover = signed.verify(old, Handover)
    if handover.consent.verify(handover.successor, Consent).predecessor != old.fingerprint:
        raise PeerError("a handover that the new keys did not agree to")
    return handover.successor


class Amendment(Document, frozen=True, tag="amendment/1"):
    """Signed by the operator of the epoch before."""

    federation: Name
    epoch: int
    role: Name | None = None
    handover: Signed | None = None


class Trust(msgspec.Struct, frozen=True, kw_only=True):
    """The content of `trust.json`. It holds nothing secret."""

    format: Literal[1] = 1
    federation: Name
    image_size: ImageSize = DEFAULT_IMAGE_SIZE
    classes: tuple[str, str] = DEFAULT_CLASSES
    operator: Identity
    authenticators: tuple[Identity, ...]
    coordinator: Identity
    former: tuple[Identity, ...] = ()
    """Retired keys. They vouch only for the past: releases, approvals and audit logs."""
    amendments: tuple[Signed, ...] = ()

    def __post_init__(self) -> None:
        if not 0 < len(self.authenticators) <= len(AUTHENTICATORS):
            raise InputError(f"A federation has 1 to {len(AUTHENTICATORS)} authenticators.")
        for role, party in self.roles.items():
            if party.name != role:
                raise InputError(f"The {role}'s identity must be named {role}, not {party.name}.")
        require_distinct_keys([*self.roles.values(), *self.former])
        _ = self.subject  # Checks the class names.

    @property
    def epoch(self) -> int:
        return len(self.amendments) + 1

    @property
    def roles(self) -> dict[str, Identity]:
        screening = dict(zip(AUTHENTICATORS, self.authenticators, strict=False))
        return {OPERATOR: self.operator, **screening, COORDINATOR: self.coordinator}

    @property
    def daemons(self) -> tuple[str, ...]:
        """The roles that sites talk to, and that keep a log."""
        return (*self.roles,)[1:]

    @property
    def list_signers(self) -> tuple[str, ...]:
        return (*self.roles,)[:-1]

    def authenticator_of(self, site: str) -> Identity:
        """The only one whose tags count for the site, so a refused site cannot try another."""
        number = int.from_bytes(hashlib.sha256(site.encode()).digest())
        return self.authenticators[number % len(self.authenticators)]

    @property
    def subject(self) -> Subject:
        return Subject(image_size=self.image_size, classes=self.classes)

    def verify_past[D: Document](self, signed: Signed, role: str, kind: type[D]) -> D:
        """Under any key that the role has had."""
        for identity in self.former:
            if identity.name == role:
                with suppress(PeerError):
                    return signed.verify(identity, kind)
        return signed.verify(self.roles[role], kind)

    def amended(self, signed: Signed) -> Self:
        amendment = signed.verify(self.operator, Amendment)
        if (amendment.federation, amendment.epoch) != (self.federation, self.epoch + 1):
            raise PeerError("an amendment of another federation or epoch")
        trust = replace(self, amendments=(*self.amendments, signed))
        if amendment.role is None:
            return trust
        if amendment.handover is None or amendment.role not in self.roles:
            raise PeerError(f"an amendment that the {amendment.role} has not signed")
        old = self.roles[amendment.role]
        new = successor_of(old, amendment.handover)
        try:
            return trust._with({amendment.role: new}, (*self.former, old))
        except InputError as error:
            raise PeerError(f"a handover to unusable keys: {error}") from None

    def check_past(self) -> None:
        """For one that comes from someone else: fingerprints vouch only for the current keys."""
        founders = {one.name: one for one in reversed(self.former) if one.name in self.roles}
        if replace(self._with(founders, ()), amendments=()).following(self.amendments) != self:
            raise PeerError("with retired keys that its amendments do not bear out")

    def following(self, amendments: Sequence[Signed]) -> Self:
        """`amendments` start at the founding. Those that this already has are passed over."""
        trust = self
        for signed in amendments[len(self.amendments) :]:
            trust = trust.amended(signed)
        return trust

    def _with(self, roles: dict[str, Identity], former: tuple[Identity, ...]) -> Self:
        operator, *authenticators, coordinator = (self.roles | roles).values()
        return replace(
            self,
            operator=operator,
            authenticators=tuple(authenticators),
            coordinator=coordinator,
            former=former,
        )


def require_distinct_keys(parties: Iterable[Identity]) -> None:
    holders: dict[bytes, str] = {}
    for party in parties:
        if holder := holders.get(party.signing_key):
            raise InputError(f"{holder} and {party.name} have the same key. Each makes its own.")
        holders[party.signing_key] = party.name
