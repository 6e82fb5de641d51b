"""The auditor's part: see why sites were flagged, and approve one that is in review."""

import time
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_authenticator.findings import Dossier, SiteFinding
from fededauth_authenticator.ledger import read_entries
from fededauth_protocol.errors import InputError
from fededauth_protocol.federation import Trust, require_keys_of
from fededauth_protocol.files import read_json
from fededauth_protocol.names import Digest, Name
from fededauth_protocol.signed import Document, Signed, sign
from fededauth_protocol.state import connect

MAX_TEXT = 2000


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
    trust = read_json(config.trust, Trust)
    keys = require_keys_of(trust.authenticator, config.state)
    if not all(
        0 < len(text.strip()) <= MAX_TEXT and text.isprintable() for text in (auditor, reason)
    ):
        raise InputError(f"Give the auditor and the reason as one line of 1 to {MAX_TEXT} letters.")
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
        keys,
        Approval(
            federation=trust.federation,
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
    with closing(connect(config.state)) as database, database:
        text = msgspec.json.encode(signed).decode()
        database.execute("INSERT INTO approvals VALUES (?, ?)", (decision, text))
    return signed
