"""The auditor's part: see why sites were flagged, approve one in review, revoke tags."""

import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import asdict

from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_authenticator.findings import Dossier, SiteFinding
from fededauth_authenticator.ledger import Ledger, read_entries
from fededauth_protocol.errors import InputError
from fededauth_protocol.events import Approved, TagsRevoked
from fededauth_protocol.lists import Roster
from fededauth_protocol.names import AUTHENTICATOR, Digest, Name, check_line
from fededauth_protocol.party import Party
from fededauth_protocol.signed import Document, Signed, sign
from fededauth_protocol.state import json_text


class Approval(Document, frozen=True, tag="approval/1"):
    """It holds for these very embeddings, under these terms, and for no others."""

    federation: Name
    site: Name
    decision: int
    dataset: Digest
    embeddings: Digest
    terms: Digest
    auditor: str
    reason: str
    issued: float


def read_dossiers(state: Path) -> list[Dossier]:
    return [
        Dossier(
            SiteFinding(**asdict(entry.finding), site=entry.request.site, images=entry.images),
            entry.exhibits,
            decision=entry.serial,
            dataset=entry.request.dataset,
            approved=entry.approval is not None,
        )
        for entry in read_entries(state)
    ]


def approve(
    config: AuthenticatorConfig, site: str, decision: int, auditor: str, reason: str
) -> Signed:
    """Works while the daemon runs. The site gets its tag the next time that it asks."""
    party = Party(config.state, AUTHENTICATOR)
    auditor, reason = check_line(auditor, "auditor"), check_line(reason, "reason")
    entry = next((one for one in read_entries(config.state) if one.request.site == site), None)
    if entry is None:
        raise InputError(f"No site named {site!r} has been screened.")
    if entry.serial != decision:
        raise InputError(
            f"The latest decision on {site} is {entry.serial}, not {decision}. Look at it first."
        )
    if entry.finding.verdict != "review" or entry.approval:
        standing = "already approved" if entry.approval else entry.finding.verdict
        raise InputError(f"{site} is {standing}. Only a site in review can be approved.")
    signed = sign(
        party.keys,
        Approval(
            federation=party.trust.federation,
            site=site,
            decision=decision,
            dataset=entry.request.dataset,
            embeddings=entry.request.embeddings,
            terms=entry.request.terms,
            auditor=auditor,
            reason=reason,
            issued=time.time(),
        ),
    )
    with closing(Ledger(party, owner=False)) as ledger, ledger.transaction():
        text = json_text(signed)
        ledger.database.execute("INSERT INTO approvals VALUES (?, ?)", (decision, text))
        ledger.log(Approved(signed))
    return signed


def revoke(config: AuthenticatorConfig, site: str, auditor: str, reason: str) -> None:
    """Every tag that the site has had. The daemon tells the coordinator."""
    auditor, reason = check_line(auditor, "auditor"), check_line(reason, "reason")
    party = Party(config.state, AUTHENTICATOR)
    with closing(Ledger(party, owner=False)) as ledger, ledger.transaction():
        roster = party.held(Roster)
        if not (roster and site in roster.sites):
            raise InputError(f"No site is named {site!r}.")
        if (own := party.trust.authenticator_of(site).name) != party.name:
            raise InputError(f"{site} is screened by {own}, so only that can revoke its tags.")
        up_to = ledger.next_serial() - 1
        ledger.database.execute("INSERT OR REPLACE INTO revocations VALUES (?, ?)", (site, up_to))
        ledger.log(TagsRevoked(site, up_to, auditor, reason))
