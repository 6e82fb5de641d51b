"""The authenticator's record of every decision, approval and revocation."""

import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fededauth_authenticator.findings import Exhibits, Finding
from fededauth_protocol.audit import AuditedState
from fededauth_protocol.events import Decided, TagListIssued, TermsSet
from fededauth_protocol.lists import Bulletin, TagList
from fededauth_protocol.messages import Decision
from fededauth_protocol.names import Digest, digest_of
from fededauth_protocol.party import Party
from fededauth_protocol.signed import Signed, sign
from fededauth_protocol.state import json_text, next_serial, query
from fededauth_protocol.tensors import Array

_SCHEMA = """
CREATE TABLE IF NOT EXISTS decisions (
    serial INTEGER PRIMARY KEY,
    site TEXT NOT NULL,
    dataset TEXT NOT NULL,
    embeddings TEXT NOT NULL,
    terms TEXT NOT NULL,  -- digest of the encoder, golden set and policy
    issued REAL NOT NULL,
    images INTEGER NOT NULL,
    verified INTEGER NOT NULL,
    finding TEXT NOT NULL,
    decision TEXT NOT NULL,
    exhibits BLOB  -- kept for a site's latest decision and its latest tag
);
CREATE INDEX IF NOT EXISTS decisions_by_site ON decisions (site, serial);
CREATE TABLE IF NOT EXISTS approvals (
    decision INTEGER PRIMARY KEY REFERENCES decisions,
    approval TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS revocations (site TEXT PRIMARY KEY, up_to INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS tag_lists (serial INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS terms (digest TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS suspect_golden (file TEXT PRIMARY KEY, detector TEXT NOT NULL)
"""
_LATEST = "serial IN (SELECT max(serial) FROM decisions GROUP BY site)"


@dataclass(frozen=True)
class Request:
    site: str
    dataset: Digest
    embeddings: Digest
    terms: Digest

    @property
    def key(self) -> tuple[str, ...]:
        return self.site, self.dataset, self.embeddings, self.terms


@dataclass(frozen=True)
class Entry:
    serial: int
    request: Request
    images: int
    finding: Finding
    exhibits: Exhibits
    approval: Signed | None


class Ledger(AuditedState):
    def __init__(self, party: Party, *, owner: bool = True) -> None:
        super().__init__(party, _SCHEMA, owner=owner)
        self._fingerprints: dict[int, Array] = {}

    def next_serial(self) -> int:
        return next_serial(self.folder, self.column("SELECT max(serial) FROM decisions")[0] or 0)

    def set_terms(self, terms: TermsSet) -> Digest:
        digest = digest_of(msgspec.json.encode(terms))
        with self.transaction():
            if self.column("SELECT digest FROM terms ORDER BY rowid DESC LIMIT 1") != [digest]:
                self.database.execute("INSERT INTO terms VALUES (?)", (digest,))
                self.log(terms)
        return digest

    def record(
        self,
        request: Request,
        issued: float,
        images: int,
        finding: Finding,
        decision: Decision,
        exhibits: Exhibits,
    ) -> None:
        """Inside a transaction, as decision number `next_serial`."""
        documents = map(json_text, (finding, decision))
        row = (*request.key, issued, images, decision.verified, *documents, exhibits.to_bytes())
        self.database.execute(
            "UPDATE decisions SET exhibits = NULL WHERE site = ? AND (? OR NOT verified)",
            (request.site, decision.verified),
        )
        self.database.execute(
            "INSERT INTO decisions VALUES (?,?,?,?,?,?,?,?,?,?,?)", (self.next_serial(), *row)
        )
        self.log(Decided(request.site, finding.verdict, decision.document), issued)

    def revoked(self) -> dict[str, int]:
        """For each site, the serial up to which its tags are revoked."""
        return dict(self.database.execute("SELECT site, up_to FROM revocations"))

    def on_hold(self) -> set[str]:
        """After a revocation, only an auditor can let a site have a tag again."""
        return set(
            self.column(
                "SELECT site FROM revocations WHERE NOT EXISTS (SELECT 1 FROM decisions "
                "WHERE decisions.site = revocations.site AND verified AND serial > up_to)"
            )
        )

    def issue_tag_list(self, days: float) -> None:
        """If the one in hand is not complete, or has lived a seventh of its life."""
        held, now, life = self.party.held(TagList, self.party.name), time.time(), days * 86400
        if held and held.revoked == self.revoked() and 0 <= now - held.issued < life / 7:
            return
        serial = next_serial(self.folder, self.column("SELECT max(serial) FROM tag_lists")[0] or 0)
        with self.transaction():
            revoked = self.revoked()
            self.database.execute("INSERT INTO tag_lists VALUES (?)", (serial,))
            self.log(TagListIssued(serial, revoked))
        party = self.party
        issued = TagList(
            federation=party.trust.federation,
            serial=serial,
            issued=now,
            expires=now + life,
            revoked=revoked,
            head=self.head(),
        )
        party.take(Bulletin(party.name, party.trust.amendments, sign(party.keys, issued)))

    def fingerprints(self, terms: Digest) -> dict[str, Array]:
        """Of the images behind each site's latest tag, if they were judged under these terms."""
        sql = (
            "SELECT serial, site FROM decisions WHERE verified AND exhibits NOT NULL AND terms = ?"
        )
        sites, known = dict(self.database.execute(sql, (terms,))), self._fingerprints
        for serial in sites.keys() - known.keys():
            (data,) = self.column("SELECT exhibits FROM decisions WHERE serial = ?", serial)
            known[serial] = Exhibits.from_bytes(data).fingerprints
        self._fingerprints = {serial: known[serial] for serial in sites}
        return {site: known[serial] for serial, site in sites.items()}

    def verdicts(self) -> dict[str, str]:
        sql = f"SELECT site, json_extract(finding, '$.verdict') FROM decisions WHERE {_LATEST}"
        return dict(self.database.execute(sql))

    def standing_decision(self, request: Request, since: float) -> Decision | None:
        """The site's latest, if it was on this very request, is recent, and is not overruled."""
        row = self.database.execute(
            "SELECT site, dataset, embeddings, terms, issued, decision, "
            "serial IN (SELECT decision FROM approvals), serial FROM decisions "
            "WHERE site = ? ORDER BY serial DESC",
            (request.site,),
        ).fetchone()
        if row and row[:4] == request.key and row[4] >= since and not row[6]:
            if row[7] <= self.revoked().get(request.site, 0):
                return None
            return msgspec.json.decode(row[5], type=Decision)
        return None

    def approval(self, request: Request) -> Signed | None:
        row = self.database.execute(
            "SELECT approval FROM approvals JOIN decisions ON approvals.decision = serial "
            "WHERE (site, dataset, embeddings, terms) = (?, ?, ?, ?) AND serial > ?",
            (*request.key, self.revoked().get(request.site, 0)),
        ).fetchone()
        return msgspec.json.decode(row[0], type=Signed) if row else None

    def attempts(self, site: str, since: float, min_images: int) -> set[Digest]:
        """The sets that it has had judged. One too small to be judged teaches it nothing."""
        rows = self.database.execute(
            "SELECT embeddings FROM decisions WHERE site = ? AND issued >= ? AND images >= ?",
            (site, since, min_images),
        )
        return {digest for (digest,) in rows}

    def set_suspect_golden(self, suspects: dict[str, str]) -> None:
        with self.database:
            self.database.execute("DELETE FROM suspect_golden")
            self.database.executemany("INSERT INTO suspect_golden VALUES (?, ?)", suspects.items())


def count_screened(folder: Path) -> int:
    return len(query(folder, "SELECT DISTINCT site FROM decisions"))


def read_findings(folder: Path) -> dict[str, Finding]:
    """Each site's latest."""
    rows = query(folder, f"SELECT site, finding FROM decisions WHERE {_LATEST}")
    return {site: msgspec.json.decode(finding, type=Finding) for site, finding in rows}


def read_entries(folder: Path) -> list[Entry]:
    """Each site's latest decision in full."""
    rows = query(
        folder,
        "SELECT serial, site, dataset, embeddings, terms, images, finding, exhibits, approval "
        f"FROM decisions LEFT JOIN approvals ON approvals.decision = serial WHERE {_LATEST}",
    )
    return [
        Entry(
            serial,
            Request(*key),
            images,
            msgspec.json.decode(finding, type=Finding),
            Exhibits.from_bytes(exhibits),
            approval and msgspec.json.decode(approval, type=Signed),
        )
        for serial, *key, images, finding, exhibits, approval in rows
    ]


def read_suspect_golden(folder: Path) -> dict[str, str]:
    return dict(query(folder, "SELECT file, detector FROM suspect_golden"))
