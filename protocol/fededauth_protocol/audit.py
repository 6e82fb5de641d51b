"""A hash-chained, signed log that cannot disagree with the state that it describes.

An entry goes into SQLite in the same transaction as its change. `audit.jsonl` is then brought up
to the same bytes, so a crash at any point loses no entry and repeats none.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import filelock
import msgspec

from fededauth_protocol.errors import FedEDAuthError
from fededauth_protocol.events import Event
from fededauth_protocol.files import write_json
from fededauth_protocol.names import Digest, Name, digest_of
from fededauth_protocol.party import Party
from fededauth_protocol.signed import Document, Signed, sign
from fededauth_protocol.state import State

LOG_FILE = "audit.jsonl"
HEAD_FILE = "audit-head.json"
HEADS_FOLDER = "heads"
"""Where a site keeps the heads that it was shown."""
START = digest_of(b"")

_SCHEMA = """
CREATE TABLE IF NOT EXISTS audit (
    number INTEGER PRIMARY KEY,
    ends_at INTEGER NOT NULL UNIQUE,  -- the file's size with this line
    line BLOB NOT NULL
);
"""


class Entry(Document, frozen=True, tag="entry/1"):
    federation: Name
    number: int
    previous: Digest
    """Of the line before, with its newline."""
    time: float
    event: Event


class Head(Document, frozen=True, tag="head/1"):
    """How a log ended at some time. It tells its holder nothing of what the log says."""

    federation: Name
    role: Name
    entries: Annotated[int, msgspec.Meta(ge=0)]
    digest: Digest


def line_of(signed: Signed) -> bytes:
    return msgspec.json.encode(signed) + b"\n"


class AuditedState(State):
    def __init__(self, party: Party, schema: str, *, owner: bool = True) -> None:
        super().__init__(party.folder, _SCHEMA + schema, owner=owner)
        self.party = party
        self._flush()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Other processes may write too, so the lock is taken before anything is read."""
        with self.database:
            self.database.execute("BEGIN IMMEDIATE")
            yield
        self._flush()

    def log(self, event: Event, now: float | None = None) -> None:
        assert self.database.in_transaction
        number, size, previous = self._end()
        entry = Entry(
            federation=self.party.trust.federation,
            number=number + 1,
            previous=previous,
            time=now or time.time(),
            event=event,
        )
        line = line_of(sign(self.party.keys, entry))
        self.database.execute(
            "INSERT INTO audit VALUES (?, ?, ?)", (entry.number, size + len(line), line)
        )

    def head(self) -> Signed:
        entries, _, digest = self._end()
        fields = {"federation": self.party.trust.federation, "role": self.party.name}
        return sign(
            self.party.keys, msgspec.convert(fields | {"entries": entries, "digest": digest}, Head)
        )

    def _end(self) -> tuple[int, int, Digest]:
        row = self.database.execute("SELECT * FROM audit ORDER BY number DESC").fetchone()
        return (row[0], row[1], digest_of(row[2])) if row else (0, 0, START)

    def _flush(self) -> None:
        path = self.folder / LOG_FILE
        with (
            filelock.FileLock(self.folder / ".audit.lock"),
            open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
        ):
            if (size := file.tell()) > self._end()[1]:
                raise FedEDAuthError(
                    f"{path} holds more than the state beside it: one of them was replaced. "
                    "Keep both as evidence, and restore a backup into a new folder."
                )
            head = self.head()  # First, so that it is never ahead of the file.
            sql = "SELECT ends_at, line FROM audit WHERE ends_at > ? ORDER BY ends_at"
            for ends_at, line in self.database.execute(sql, (size,)):
                file.write(line[-(ends_at - size) :])
            file.flush()
            os.fsync(file.fileno())
            write_json(self.folder / HEAD_FILE, head)
