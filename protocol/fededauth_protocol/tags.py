"""The authenticator's two answers, and the check that lets a site into a round."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from fededauth_protocol.errors import PeerError
from fededauth_protocol.identity import Identity
from fededauth_protocol.names import Digest, Name
from fededauth_protocol.signed import Document, Signed
from fededauth_protocol.trust import Trust

Verdict = Literal["verified", "review", "rejected", "insufficient"]
Count = Annotated[int, Meta(ge=0)]

RENEW_AFTER = 0.75
"""The share of its lifetime after which a tag is replaced, so that the two overlap."""


class Tag(Document, frozen=True, tag="tag/1"):
    """States that one snapshot of one site's images passed screening."""

    federation: Name
    site: Name
    site_key: Digest
    dataset: Digest
    class_counts: tuple[Count, Count]
    encoder: Digest
    golden_set: Digest
    policy: Digest
    serial: int
    issued: float
    expires: float


class Refusal(Document, frozen=True, tag="refusal/1"):
    """Its reason is coarse, so that a site cannot steer by it."""

    federation: Name
    site: Name
    dataset: Digest
    verdict: Literal["review", "rejected", "insufficient"]
    reason: str
    issued: float


class Voucher(Document, frozen=True, tag="voucher/1"):
    """Signed by a site, for an update that travels outside our protocol."""

    tag: Signed
    context: str
    payload: Digest


class Ticket(Struct, frozen=True):
    site: Name
    voucher: Signed


class VerifiedTag(Tag, frozen=True):
    """Only `verify_tag` makes one."""


def verify_tag(signed: Signed | None, trust: Trust, site: Identity, now: float) -> VerifiedTag:
    if signed is None:
        raise PeerError("no tag")
    try:
        tag = signed.verify(trust.authenticator_of(site.name), Tag)
    except PeerError as error:
        raise PeerError(f"forged tag: {error}") from None
    if tag.federation != trust.federation:
        raise PeerError("replayed tag: it is from another federation")
    if (tag.site, tag.site_key) != (site.name, site.fingerprint):
        raise PeerError("another site's tag")
    if not now < tag.expires:
        raise PeerError("expired tag")
    if not sum(tag.class_counts):
        raise PeerError("the tag covers no images")
    return VerifiedTag(**asdict(tag))
