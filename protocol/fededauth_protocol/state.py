"""A role's state folder: SQLite and content-addressed blobs, with a format version."""

import hashlib
import shutil
import sqlite3
import time
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import filelock
import msgspec

from fededauth_protocol.errors import FedEDAuthError, InputError
from fededauth_protocol.files import DRAFT_SUFFIX, read_json, write_atomically, write_json
from fededauth_protocol.names import Digest, digest_of

FORMAT = 1
DATABASE_FILE = "state.sqlite"
_LOCK_FILE = ".lock"
_RESTORED_FILE = "restored.json"


class BlobStore:
    """Files named by their SHA-256. Several processes may share one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._whole: set[Digest] = set()

    def path(self, digest: Digest) -> Path:
        return self.folder / digest.removeprefix("sha256:")

    def put(self, data: bytes) -> Digest:
        digest = digest_of(data)
        if not self.holds(digest):
            write_atomically(self.path(digest), data, private=True)
            self._whole.add(digest)
        return digest

    def find(self, digest: Digest) -> bytes | None:
        """The blob, unless it is absent or damaged."""
        try:
            data = self.path(digest).read_bytes()
        except FileNotFoundError:
            return None
        return data if digest_of(data) == digest else None

    def get(self, digest: Digest) -> bytes:
        return self.require(digest).read_bytes()

    def holds(self, digest: Digest) -> bool:
        """Whether the blob is there and whole. It is read through only once."""
        if digest not in self._whole and self.path(digest).exists():
            with self.path(digest).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == self.path(digest).name:
                    self._whole.add(digest)
        return digest in self._whole and self.path(digest).exists()

    def require(self, digest: Digest) -> Path:
        if not self.holds(digest):
            raise FedEDAuthError(
                f"{self.path(digest)} is missing or damaged. Restore the folder from a backup."
            )
        return self.path(digest)

    def keep_only(self, digests: Collection[Digest]) -> None:
        self._whole.intersection_update(digests)
        for path in set(self.folder.glob("[!.]*")) - {self.path(digest) for digest in digests}:
            with suppress(PermissionError):  # Windows keeps what is open. It goes next time.
                path.unlink()


def lock_folder(folder: Path) -> filelock.BaseFileLock:
    """Held until it is released or the process ends, however that happens."""
    lock = filelock.FileLock(folder / _LOCK_FILE, thread_local=False)
    try:
        lock.acquire(timeout=0.5)  # `is_in_use` takes it for a moment.
    except filelock.Timeout:
        raise InputError(f"Another process is using {folder}. Stop it first.") from None
    return lock


def is_in_use(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / _LOCK_FILE, blocking=False):
            return False
    except filelock.Timeout:
        return True


def mark_restored(folder: Path) -> None:
    write_json(folder / _RESTORED_FILE, int(time.time()))


def next_serial(folder: Path, last: int) -> int:
    """After a restore it jumps to the clock's seconds, past any that the lost state had used."""
    marker = folder / _RESTORED_FILE
    return max(last, read_json(marker, int) if marker.exists() else 0) + 1


def json_text(value: object) -> str:
    """For a TEXT column."""
    return msgspec.json.encode(value).decode()


def connect(folder: Path) -> sqlite3.Connection:
    """Open the database of a role that may be running in another process."""
    database = sqlite3.connect(folder / DATABASE_FILE, timeout=30)
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        database.close()
        raise InputError(f"{folder} has state format {version}. Upgrade FedEDAuth to open it.")
    return database


def query(folder: Path, sql: str, *parameters: object) -> list[Any]:
    """Read a role's state. A role that has never started has no rows."""
    if not (folder / DATABASE_FILE).exists():
        return []
    with closing(connect(folder)) as database:
        if not database.execute("PRAGMA user_version").fetchone()[0]:
            return []
        return database.execute(sql, parameters).fetchall()


class State:
    """Write inside `with state.database:` to be atomic.

    The `owner` is the daemon, and there is one. Commands may write to the database beside it.
    """

    def __init__(self, folder: Path, schema: str, *, owner: bool = True) -> None:
        self.folder = folder
        self._lock = lock_folder(folder) if owner else None
        self.blobs = BlobStore(folder / "blobs")
        self.spool = folder / "spool"
        if owner:
            shutil.rmtree(self.spool, ignore_errors=True)
            self.spool.mkdir(mode=0o700, exist_ok=True)
            for where in ("blobs", "cache", "encoders", "releases/*"):
                for draft in folder.glob(f"{where}/.*{DRAFT_SUFFIX}"):
                    draft.unlink()
        (folder / DATABASE_FILE).touch(mode=0o600)
        self.database = connect(folder)
        self.database.execute("PRAGMA journal_mode = WAL")
        self.database.executescript(
            f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {FORMAT}; COMMIT"
        )

    def column(self, sql: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.database.execute(sql, parameters)]

    def close(self) -> None:
        self.database.close()
        if self._lock:
            self._lock.release()
