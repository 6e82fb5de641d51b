"""A role's state folder: SQLite and content-addressed blobs, with a format version."""

import shutil
import sqlite3
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

import filelock

from fededauth_protocol.errors import FedEDAuthError, InputError
from fededauth_protocol.files import write_atomically
from fededauth_protocol.names import Digest, digest_of

FORMAT = 1
DATABASE_FILE = "state.sqlite"


class BlobStore:
    """Files named by their SHA-256. Several processes may share one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, digest: Digest) -> Path:
        return self.folder / digest.removeprefix("sha256:")

    def put(self, data: bytes) -> Digest:
        digest = digest_of(data)
        write_atomically(self.path(digest), data, private=True)
        return digest

    def find(self, digest: Digest) -> bytes | None:
        """The blob, unless it is absent or damaged."""
        try:
            data = self.path(digest).read_bytes()
        except FileNotFoundError:
            return None
        return data if digest_of(data) == digest else None

    def get(self, digest: Digest) -> bytes:
        data = self.find(digest)
        if data is None:
            raise FedEDAuthError(
                f"{self.path(digest)} is missing or damaged. Restore the folder from a backup."
            )
        return data

    def keep_only(self, digests: Collection[Digest]) -> None:
        for path in set(self.folder.glob("*")) - {self.path(digest) for digest in digests}:
            path.unlink()


def lock_folder(folder: Path) -> filelock.BaseFileLock:
    """Held until it is released or the process ends, however that happens."""
    lock = filelock.FileLock(folder / ".lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is using {folder}. Stop it first.") from None
    return lock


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
    """The folder as its owner opens it. Write inside `with state.database:` to be atomic."""

    def __init__(self, folder: Path, schema: str) -> None:
        self.folder = folder
        self._lock = lock_folder(folder)
        self.blobs = BlobStore(folder / "blobs")
        self.spool = folder / "spool"
        shutil.rmtree(self.spool, ignore_errors=True)
        self.spool.mkdir(mode=0o700, exist_ok=True)
        (folder / DATABASE_FILE).touch(mode=0o600)
        self.database = connect(folder)
        self.database.execute("PRAGMA journal_mode = WAL")
        self.database.executescript(f"BEGIN; {schema}; PRAGMA user_version = {FORMAT}; COMMIT")

    def close(self) -> None:
        self.database.close()
        self._lock.release()
