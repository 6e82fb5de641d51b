"""The authenticator's record of every decision."""

from pathlib import Path

import msgspec

from fededauth_authenticator.screen import Finding
from fededauth_protocol.messages import Decision
from fededauth_protocol.names import Digest
from fededauth_protocol.state import State, query

_SCHEMA = """
CREATE TABLE IF NOT EXISTS decisions (
    serial INTEGER PRIMARY KEY,
    site TEXT NOT NULL,
    request TEXT NOT NULL,  -- digest of the site's key, its submission and the terms
    issued REAL NOT NULL,
    finding TEXT NOT NULL,
    decision TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS decisions_by_site ON decisions (site, serial)
"""


class Ledger(State):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, _SCHEMA)

    def next_serial(self) -> int:
        (last,) = self.database.execute("SELECT max(serial) FROM decisions").fetchone()
        return int(last or 0) + 1

    def record(
        self, site: str, request: Digest, issued: float, finding: Finding, decision: Decision
    ) -> None:
        documents = (msgspec.json.encode(value).decode() for value in (finding, decision))
        with self.database:
            self.database.execute(
                "INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?)",
                (self.next_serial(), site, request, issued, *documents),
            )

    def standing_decision(self, site: str, request: Digest, since: float) -> Decision | None:
        """The site's latest decision, if that was on this very request and is recent."""
        row = self.database.execute(
            "SELECT request, issued, decision FROM decisions WHERE site = ? ORDER BY serial DESC",
            (site,),
        ).fetchone()
        if row and row[0] == request and row[1] >= since:
            return msgspec.json.decode(row[2], type=Decision)
        return None


def read_findings(folder: Path) -> dict[str, Finding]:
    """Each site's latest."""
    rows = query(folder, "SELECT site, finding FROM decisions ORDER BY serial")
    return {site: msgspec.json.decode(finding, type=Finding) for site, finding in rows}
