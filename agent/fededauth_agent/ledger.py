"""The agent's record: its pinned encoder, its snapshots, the decisions on them, and releases."""

from pathlib import Path

import msgspec

from fededauth_models.folders import ImageSet
from fededauth_protocol.errors import InputError
from fededauth_protocol.messages import Decision
from fededauth_protocol.names import Digest
from fededauth_protocol.signed import Signed
from fededauth_protocol.state import State, query

_SCHEMA = """
CREATE TABLE IF NOT EXISTS encoders (id INTEGER PRIMARY KEY, digest TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS decisions (
    id INTEGER PRIMARY KEY,
    verified INTEGER NOT NULL,
    document TEXT NOT NULL UNIQUE
);
CREATE TABLE IF NOT EXISTS releases (id INTEGER PRIMARY KEY, record TEXT NOT NULL UNIQUE);
CREATE TABLE IF NOT EXISTS datasets (
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,
    files TEXT NOT NULL  -- a JSON list; an image's id is its place in it
)
"""


class Ledger(State):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, _SCHEMA)

    def add_dataset(self, images: ImageSet) -> Digest:
        digest = self.blobs.put(images.snapshot())
        with self.database:
            self.database.execute(
                "INSERT OR REPLACE INTO datasets VALUES (NULL, ?, ?)",
                (digest, msgspec.json.encode(images.files).decode()),
            )
        return digest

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


def is_decided(folder: Path) -> bool:
    return bool(query(folder, "SELECT 1 FROM decisions LIMIT 1"))


def latest_release(folder: Path) -> Signed | None:
    rows = query(folder, "SELECT record FROM releases ORDER BY id DESC LIMIT 1")
    return msgspec.json.decode(rows[0][0], type=Signed) if rows else None


def files_of(folder: Path, dataset: str, ids: list[int]) -> list[str]:
    """`dataset` is the start of a snapshot's digest, or empty for the latest snapshot."""
    rows = query(
        folder,
        "SELECT files FROM datasets WHERE instr(digest, ?) = 1 ORDER BY id DESC LIMIT 1",
        "sha256:" + dataset.removeprefix("sha256:"),
    )
    if not rows:
        raise InputError(f"{folder} holds no such snapshot of images.")
    files = msgspec.json.decode(rows[0][0], type=list[str])
    if wrong := [one for one in ids if not 0 <= one < len(files)]:
        raise InputError(f"There is no image {wrong[0]}: the snapshot has {len(files)}.")
    return [files[one] for one in ids]
