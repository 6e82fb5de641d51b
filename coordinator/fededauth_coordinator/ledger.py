"""The coordinator's record: rounds, who took part, what was refused, and the current model."""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from fededauth_coordinator.aggregation import GlobalModel
from fededauth_coordinator.conduct import HISTORY, Entry, suspended
from fededauth_coordinator.retraction import MAX_KEPT_UPDATES, Kept
from fededauth_coordinator.round import Contribution
from fededauth_protocol.errors import InputError
from fededauth_protocol.names import Digest
from fededauth_protocol.release import RECORD_FILE, Metrics
from fededauth_protocol.state import State, connect, query
from fededauth_protocol.tensors import Tensors, pack, unpack

MAX_REFUSALS_PER_SITE = 1000
"""Older ones are dropped, so that a site cannot fill the disk."""

_SCHEMA = """
CREATE TABLE IF NOT EXISTS rounds (
    number INTEGER PRIMARY KEY,  -- 0 is the pretrained start
    closed REAL NOT NULL,
    frozen TEXT NOT NULL,
    checkpoint TEXT NOT NULL,
    validation TEXT
);
CREATE TABLE IF NOT EXISTS contributions (
    round INTEGER NOT NULL,
    site TEXT NOT NULL,
    tag_serial INTEGER NOT NULL,
    delta TEXT NOT NULL,
    PRIMARY KEY (round, site)
);
CREATE TABLE IF NOT EXISTS kept (
    site TEXT NOT NULL,
    round INTEGER NOT NULL,
    lean REAL NOT NULL,
    share REAL NOT NULL,
    delta TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS tags (
    site TEXT NOT NULL,
    serial INTEGER NOT NULL,
    tag TEXT NOT NULL,
    PRIMARY KEY (site, serial)
);
CREATE TABLE IF NOT EXISTS refusals (
    id INTEGER PRIMARY KEY,
    time REAL NOT NULL,
    site TEXT NOT NULL,
    round INTEGER NOT NULL,
    reason TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS refusals_by_site ON refusals (site, id);
CREATE TABLE IF NOT EXISTS conduct (
    id INTEGER PRIMARY KEY,
    site TEXT NOT NULL,
    round INTEGER NOT NULL,
    suspicion REAL NOT NULL,
    lean REAL,
    reason TEXT NOT NULL,
    time REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS conduct_by_site ON conduct (site, id)
"""
_SUSPICIONS = "SELECT site, suspicion FROM (SELECT *, max(id) FROM conduct GROUP BY site)"


class Ledger(State):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, _SCHEMA)

    def latest(self) -> tuple[int, Tensors, GlobalModel] | None:
        """The last finished round's number, the frozen weights and the model."""
        row = self.database.execute(
            "SELECT number, frozen, checkpoint FROM rounds ORDER BY number DESC"
        ).fetchone()
        if row is None:
            return None
        return (
            row[0],
            unpack(self.blobs.get(row[1])),
            GlobalModel.from_bytes(self.blobs.get(row[2])),
        )

    def start(self, frozen: Tensors, model: GlobalModel) -> None:
        self.commit(0, self.blobs.put(pack(frozen)), self.blobs.put(model.to_bytes()), [])

    def commit(
        self,
        number: int,
        frozen: Digest,
        checkpoint: Digest,
        counted: Sequence[Contribution],
        entries: Sequence[Entry] = (),
        shares: Sequence[float] = (),
    ) -> None:
        """Both blobs must be stored already: the round is finished once this returns."""
        with self.database:
            self.database.execute(
                "INSERT INTO rounds VALUES (?, ?, ?, ?, NULL)",
                (number, time.time(), frozen, checkpoint),
            )
            for one in counted:
                self.database.execute(
                    "INSERT INTO contributions VALUES (?, ?, ?, ?)",
                    (number, one.tag.site, one.tag.serial, one.digest),
                )
                self.add_tag(one.tag.site, one.tag.serial, one.signed_tag)
            _add_entries(self.database, entries)
            leans = {entry.site: entry.lean for entry in entries}
            for one, share in zip(counted, shares, strict=False):
                one.file.replace(self.blobs.path(one.digest))
                row = (one.tag.site, number, leans[one.tag.site], share, one.digest)
                self.database.execute("INSERT INTO kept VALUES (?, ?, ?, ?, ?)", row)
            self.database.execute(
                "DELETE FROM kept WHERE rowid <= (SELECT max(rowid) FROM kept) - ?",
                (MAX_KEPT_UPDATES,),
            )
        kept = [delta for (delta,) in self.database.execute("SELECT delta FROM kept")]
        self.blobs.keep_only({frozen, checkpoint, *kept})

    def kept_updates(self) -> list[Kept]:
        sql = "SELECT site, round, lean, share, delta FROM kept ORDER BY rowid"
        return [Kept(*row, self.blobs.path(delta)) for *row, delta in self.database.execute(sql)]

    def add_entries(self, entries: Sequence[Entry]) -> None:
        with self.database:
            _add_entries(self.database, entries)

    def suspicions(self) -> dict[str, float]:
        return dict(self.database.execute(_SUSPICIONS))

    def recent_leans(self) -> list[float]:
        sql = "SELECT lean FROM conduct WHERE lean NOT NULL ORDER BY id DESC LIMIT ?"
        return [lean for (lean,) in self.database.execute(sql, (HISTORY,))]

    def add_tag(self, site: str, serial: int, signed: object) -> None:
        self.database.execute(
            "INSERT OR IGNORE INTO tags VALUES (?, ?, ?)",
            (site, serial, msgspec.json.encode(signed).decode()),
        )

    def add_validation(self, number: int, metrics: Metrics) -> None:
        with self.database:
            self.database.execute(
                "UPDATE rounds SET validation = ? WHERE number = ?",
                (msgspec.json.encode(metrics).decode(), number),
            )

    def add_refusal(self, site: str, number: int, reason: str) -> None:
        with self.database:
            self.database.execute(
                "INSERT INTO refusals VALUES (NULL, ?, ?, ?, ?)",
                (time.time(), site, number, reason),
            )
            self.database.execute(
                "DELETE FROM refusals WHERE site = ?1 AND id <= "
                "(SELECT id FROM refusals WHERE site = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)",
                (site, MAX_REFUSALS_PER_SITE),
            )

    def serials(self) -> dict[str, int]:
        return dict(self.database.execute("SELECT site, max(serial) FROM tags GROUP BY site"))

    def last_turns(self) -> dict[str, int]:
        turns = "SELECT site, round FROM contributions UNION SELECT site, round FROM conduct"
        return dict(self.database.execute(f"SELECT site, max(round) FROM ({turns}) GROUP BY 1"))


def _add_entries(database: sqlite3.Connection, entries: Sequence[Entry]) -> None:
    database.executemany(
        "INSERT INTO conduct VALUES (NULL, ?, ?, ?, ?, ?, ?)",
        [(*msgspec.structs.astuple(entry), time.time()) for entry in entries],
    )


def read_conduct(folder: Path) -> dict[str, list[Entry]]:
    """Each site's record, oldest first."""
    records: dict[str, list[Entry]] = {}
    for row in query(
        folder, "SELECT site, round, suspicion, lean, reason FROM conduct ORDER BY id"
    ):
        records.setdefault(row[0], []).append(Entry(*row))
    return dict(sorted(records.items()))


def suspended_sites(folder: Path) -> set[str]:
    return suspended(dict(query(folder, _SUSPICIONS)))


def reinstate(folder: Path, site: str, by: str, reason: str) -> None:
    """The coordinator may be running: it reads the records again before every round."""
    if not (by.strip() and reason.strip()):
        raise InputError("Give your name and a reason: both go on the record.")
    if site not in suspended_sites(folder):
        raise InputError(f"{site!r} is not suspended.")
    entry = Entry(site, rounds_done(folder), 0.0, reason=f"reinstated by {by!r}: {reason!r}")
    with closing(connect(folder)) as database, database:
        _add_entries(database, [entry])


def release_folder(folder: Path, rounds: int) -> Path:
    return folder / "releases" / f"round-{rounds:06d}"


def latest_release(folder: Path) -> Path | None:
    return max((record.parent for record in folder.glob(f"releases/*/{RECORD_FILE}")), default=None)


def rounds_done(folder: Path) -> int:
    return sum(number or 0 for (number,) in query(folder, "SELECT max(number) FROM rounds"))


def rounds_by_site(folder: Path) -> dict[str, int]:
    return dict(query(folder, "SELECT site, count(*) FROM contributions GROUP BY site"))


def learning_curve(folder: Path) -> dict[int, Metrics]:
    rows = query(folder, "SELECT number, validation FROM rounds WHERE validation NOT NULL")
    return {number: msgspec.json.decode(text, type=Metrics) for number, text in sorted(rows)}


def read_refusals(folder: Path) -> list[tuple[str, int, str]]:
    """Site, round and reason, oldest first."""
    return query(folder, "SELECT site, round, reason FROM refusals ORDER BY id")
