"""A state folder as one zip file, taken while its role runs. Private keys in it are encrypted."""

import base64
import errno
import secrets
import shutil
import sqlite3
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Literal

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from fededauth_protocol.audit import HEAD_FILE, LOG_FILE, AuditedState
from fededauth_protocol.errors import InputError
from fededauth_protocol.events import Restored
from fededauth_protocol.files import atomic_file, write_atomically
from fededauth_protocol.identity import Keys
from fededauth_protocol.messages import STATUS_FILE
from fededauth_protocol.names import AUTHENTICATOR, COORDINATOR, Name, role_of
from fededauth_protocol.party import Party
from fededauth_protocol.state import DATABASE_FILE, connect, mark_restored

MIN_PASSPHRASE = 12
_HELD_OPEN = 32
_MANIFEST = "backup.json"
_MAX_MANIFEST_BYTES = 1 << 20
# The log is written again from the database. The rest is made or fetched again.
_LEFT_OUT = (".", "spool", "cache", "mosquitto", DATABASE_FILE, STATUS_FILE, LOG_FILE, HEAD_FILE)


class Manifest(msgspec.Struct, frozen=True):
    format: Literal[1]
    name: Name
    created: float
    salt: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
    keys: bytes
    """A Fernet token: the *.pem files, as JSON."""


def back_up(folder: Path, archive: Path, passphrase: str) -> None:
    name = Keys.load(folder).name
    if len(passphrase) < MIN_PASSPHRASE:
        raise InputError(f"The passphrase guards private keys: give {MIN_PASSPHRASE} characters.")
    if archive.exists() or archive.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{archive} exists, or is in the state folder. Choose another name.")
    with ExitStack() as stack:
        paths, opened = _freeze(folder, stack)
        pems = {path.name: path.read_bytes() for path in paths if path.suffix == ".pem"}
        salt = secrets.token_bytes(16)
        keys = _cipher(passphrase, salt).encrypt(msgspec.json.encode(pems))
        with atomic_file(archive, private=True) as raw, zipfile.ZipFile(raw, "w") as out:
            out.writestr(_MANIFEST, msgspec.json.encode(Manifest(1, name, time.time(), salt, keys)))
            for path in (path for path in paths if path.suffix != ".pem"):
                member = path.relative_to(folder).as_posix()
                with (
                    suppress(FileNotFoundError),  # An update that has gone into a release.
                    opened.get(path) or path.open("rb") as source,
                    out.open(member, "w", force_zip64=True) as target,
                ):
                    shutil.copyfileobj(source, target)


def _freeze(folder: Path, stack: ExitStack) -> tuple[list[Path], dict[Path, IO[bytes]]]:
    """The files as of one moment, for which writers wait.

    The largest blobs, which the next round would prune, are held open.
    """
    opened: dict[Path, IO[bytes]] = {}
    with ExitStack() as pause:
        if (folder / DATABASE_FILE).exists():
            pause.enter_context(closing(connect(folder))).execute("BEGIN IMMEDIATE")
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / DATABASE_FILE
            with closing(connect(folder)) as source, closing(sqlite3.connect(copy)) as target:
                source.backup(target)
            opened[folder / DATABASE_FILE] = stack.enter_context(copy.open("rb"))
        paths, sizes = [*opened, *_walk(folder)], {}
        for path in folder.glob("blobs/[!.]*"):
            with suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
        for path in sorted(sizes, key=sizes.__getitem__)[-_HELD_OPEN:]:
            with suppress(FileNotFoundError):
                opened[path] = stack.enter_context(path.open("rb"))
    return paths, opened


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(_LEFT_OUT):
            yield from (one for one in (path, *path.rglob("[!.]*")) if one.is_file())


def restore(archive: Path, folder: Path, passphrase: str) -> Manifest:
    """The folder appears whole, or not at all."""
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Move it aside, or choose another --state.")
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.absolute().parent) as temporary:
        draft = Path(temporary) / "state"
        draft.mkdir(mode=0o700)
        manifest = _unpack(archive, draft, passphrase)
        mark_restored(draft)
        if (
            role_of(manifest.name) in (AUTHENTICATOR, COORDINATOR)
            and (draft / DATABASE_FILE).exists()
        ):
            with closing(AuditedState(Party(draft), "")) as state, state.transaction():
                state.log(Restored(manifest.created))
        if folder.exists():
            folder.rmdir()
        draft.rename(folder)
    return manifest


def _unpack(archive: Path, draft: Path, passphrase: str) -> Manifest:
    source, manifest = open_archive(archive)
    with source, _damage(archive):
        try:
            data = _cipher(passphrase, manifest.salt).decrypt(manifest.keys)
        except InvalidToken:
            raise InputError(f"That is not the passphrase of {archive}.") from None
        members = [one for one in source.infolist() if one.filename != _MANIFEST]
        if sum(one.file_size for one in members) > shutil.disk_usage(draft).free:
            raise InputError(f"There is no room on the disk for what {archive} holds.")
        for member in members:
            path = Path(source.extract(member, draft))
            path.chmod(0o700 if member.is_dir() else 0o600)
    for name, content in msgspec.json.decode(data, type=dict[str, bytes]).items():
        write_atomically(draft / Path(name).name, content, private=True)
    return manifest


def open_archive(archive: Path) -> tuple[zipfile.ZipFile, Manifest]:
    if not archive.is_file():
        raise InputError(f"The file {archive} does not exist.")
    with _damage(archive):
        source = zipfile.ZipFile(archive)
        if any(one.compress_type != zipfile.ZIP_STORED for one in source.infolist()):
            raise ValueError("it was packed again")
        with source.open(_MANIFEST) as file:
            return source, msgspec.json.decode(file.read(_MAX_MANIFEST_BYTES), type=Manifest)


@contextmanager
def _damage(archive: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # A seek to a false offset.
            raise
        raise InputError(f"{archive} is damaged, or not a backup of ours: {error}") from None


def _cipher(passphrase: str, salt: bytes) -> Fernet:
    key = Scrypt(salt, 32, n=2**17, r=8, p=1).derive(passphrase.encode(errors="surrogateescape"))
    return Fernet(base64.urlsafe_b64encode(key))
