"""The agent's record: its pinned encoder, the decisions on its images, and its releases."""

from pathlib import Path

import msgspec

from fededauth_protocol.messages import Decision
from fededauth_protocol.names import Digest
from fededauth_protocol.signed import Signed
from fededauth_protocol.state import State

_SCHEMA = """
CREATE TABLE IF NOT EXISTS encoders (id INTEGER PRIMARY KEY, digest TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS decisions (
    id INTEGER PRIMARY KEY,
    verified INTEGER NOT NULL,
    document TEXT NOT NULL UNIQUE
);
CREATE TABLE IF NOT EXISTS releases (id INTEGER PRIMARY KEY, record TEXT NOT NULL UNIQUE)
"""


class Ledger(State):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, _SCHEMA)

    def pinned_encoder(self) -> Digest | None:
        row = self.database.execute("SELECT digest FROM encoders ORDER BY id DESC").fetchone()
        return row[0] if row else None

    def pin_encoder(self, digest: Digest) -> None:
        if digest != self.pinned_encoder():
            with self.database:
                self.database.execute("INSERT INTO encoders VALUES (NULL, ?)", (digest,))

    def latest_tag(self) -> Signed | None:
        row = self.database.execute(
            "SELECT document FROM decisions WHERE verified ORDER BY id DESC"
        ).fetchone()
        return msgspec.json.decode(row[0], type=Signed) if row else None

    def add_decision(self, decision: Decision) -> None:
        with self.database:
            self.database.execute(
                "INSERT OR IGNORE INTO decisions VALUES (NULL, ?, ?)",
                (decision.verified, msgspec.json.encode(decision.document).decode()),
            )

    def add_release(self, record: Signed) -> None:
        with self.database:
            self.database.execute(
                "INSERT OR IGNORE INTO releases VALUES (NULL, ?)",
                (msgspec.json.encode(record).decode(),),
            )
