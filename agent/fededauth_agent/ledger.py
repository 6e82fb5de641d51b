"""The agent's record: its pinned encoder, its snapshots, the decisions on them, and releases."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from fededauth_models.folders import ImageSet
from fededauth_protocol.audit import HEADS_FOLDER
from fededauth_protocol.auditing import verify_head
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import read_json, write_json
from fededauth_protocol.messages import Decision
from fededauth_protocol.names import Digest
from fededauth_protocol.release import RECORD_FILE
from fededauth_protocol.signed import Signed
from fededauth_protocol.state import State, json_text, query
from fededauth_protocol.trust import Trust

log = logging.getLogger(__name__)

_SCHEMA = """
CREATE TABLE IF NOT EXISTS encoders (id INTEGER PRIMARY KEY, digest TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS decisions (
    id INTEGER PRIMARY KEY,
    verified INTEGER NOT NULL,
    document TEXT NOT NULL UNIQUE
);
CREATE TABLE IF NOT EXISTS releases (
    id INTEGER PRIMARY KEY,
    model TEXT NOT NULL UNIQUE,
    record TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS withdrawn (model TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS embeddings (
    dataset TEXT NOT NULL,
    encoder TEXT NOT NULL,
    blob TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS datasets (
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,
    files TEXT NOT NULL  -- a JSON list; an image's id is its place in it
)
"""
_STANDING = "FROM releases WHERE model NOT IN withdrawn ORDER BY id DESC"
_LATEST_TAG = "SELECT document FROM decisions WHERE verified ORDER BY id DESC LIMIT 1"
_WITHDRAWN = "SELECT model FROM withdrawn"
_PINNED = "SELECT digest FROM encoders ORDER BY id DESC LIMIT 1"


class Ledger(State):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, _SCHEMA)
        self._heads: dict[str, Signed] = {}

    def add_dataset(self, images: ImageSet) -> Digest:
        digest = self.blobs.put(images.snapshot())
        with self.database:
            self.database.execute(
                "INSERT OR REPLACE INTO datasets VALUES (NULL, ?, ?)",
                (digest, json_text(images.files)),
            )
        self._prune()
        return digest

    def pinned_encoder(self) -> Digest | None:
        return next(iter(self.column(_PINNED)), None)

    def pin_encoder(self, encoder: Digest) -> None:
        if encoder != self.pinned_encoder():
            with self.database:
                self.database.execute("INSERT INTO encoders VALUES (NULL, ?)", (encoder,))

    def embedded(self, encoder: Digest) -> tuple[Digest, Digest] | None:
        """The last snapshot that this encoder saw, and the blob of its embeddings."""
        sql = "SELECT dataset, blob FROM embeddings WHERE encoder = ?"
        row = self.database.execute(sql, (encoder,)).fetchone()
        return row if row and all(map(self.blobs.holds, row)) else None

    def add_embeddings(self, dataset: Digest, encoder: Digest, data: bytes) -> None:
        """Running an encoder pins it."""
        row = (dataset, encoder, self.blobs.put(data))
        self.pin_encoder(encoder)
        with self.database:
            self.database.execute("DELETE FROM embeddings")
            self.database.execute("INSERT INTO embeddings VALUES (?, ?, ?)", row)
        self._prune()

    def _prune(self) -> None:
        tagged = "json_extract(json_extract(document, '$.text'), '$.dataset')"
        needed = self.column(
            "SELECT dataset FROM embeddings UNION SELECT blob FROM embeddings "
            "UNION SELECT * FROM (SELECT digest FROM datasets ORDER BY id DESC LIMIT 1) "
            f"UNION SELECT * FROM (SELECT {tagged} FROM decisions WHERE verified "
            "ORDER BY id DESC LIMIT 1)"
        )
        self.blobs.keep_only(needed)

    def witness(self, signed: Signed, trust: Trust) -> None:
        """Keep the newest head of a role's log. One that the log has lost is kept for good."""
        if signed in self._heads.values():
            return
        head = verify_head(signed, trust)
        self._heads[head.role] = signed
        path = self.folder / HEADS_FOLDER / f"{head.role}.json"
        if path.exists():
            earlier = read_json(path, Signed)
            if earlier == signed:
                return
            old = verify_head(earlier, trust)
            if old.entries >= head.entries and old.digest != head.digest:
                log.warning("The %s's audit log has lost its entry %d", head.role, old.entries)
                write_json(path.with_stem(f"{head.role}-{old.entries}"), earlier)
        write_json(path, signed)

    def latest_tag(self) -> Signed | None:
        return next(iter(_documents(self.database.execute(_LATEST_TAG))), None)

    def add_decision(self, decision: Decision) -> None:
        with self.database:
            self.database.execute(
                "INSERT OR IGNORE INTO decisions VALUES (NULL, ?, ?)",
                (decision.verified, json_text(decision.document)),
            )
        self._prune()

    def add_release(self, record: Signed, model: Digest) -> None:
        """Its record goes into a folder too, as a witness of the coordinator's log."""
        write_json(
            self.folder / "releases" / model.removeprefix("sha256:")[:16] / RECORD_FILE, record
        )
        with self.database:
            self.database.execute(
                "INSERT OR REPLACE INTO releases VALUES (NULL, ?, ?)", (model, json_text(record))
            )
            self.database.execute("DELETE FROM withdrawn WHERE model = ?", (model,))

    def withdraw(self, models: Collection[Digest]) -> list[Digest]:
        """Returns those that the site held as good until now."""
        held = [model for model in self.models() if model in models]
        new = set(models).difference(self.column(_WITHDRAWN))
        with self.database:
            self.database.executemany("INSERT INTO withdrawn VALUES (?)", zip(new, strict=True))
        return held

    def models(self) -> list[Digest]:
        """Of the releases that stand, newest first."""
        return self.column(f"SELECT model {_STANDING}")


def is_decided(folder: Path) -> bool:
    return bool(query(folder, "SELECT 1 FROM decisions LIMIT 1"))


def pinned_encoder(folder: Path) -> Digest | None:
    return next((digest for (digest,) in query(folder, _PINNED)), None)


def latest_tag(folder: Path) -> Signed | None:
    return next(iter(_documents(query(folder, _LATEST_TAG))), None)


def received_releases(folder: Path) -> list[Signed]:
    """Those that stand, newest first."""
    return _documents(query(folder, f"SELECT record {_STANDING}"))


def withdrawn_models(folder: Path) -> set[Digest]:
    return {model for (model,) in query(folder, _WITHDRAWN)}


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


def _documents(rows: Iterable[tuple[str]]) -> list[Signed]:
    return [msgspec.json.decode(text, type=Signed) for (text,) in rows]
