"""Atomic writes, and typed reads of JSON and TOML files."""

import os
import re
import secrets
import sys
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import tomli_w

from fededauth_protocol.errors import InputError

MAX_DOCUMENT_BYTES = 64 << 20
DRAFT_SUFFIX = ".part"


@contextmanager
def atomic_file(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """After a crash or a power cut, `path` holds either its old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}{DRAFT_SUFFIX}")
    mode = 0o600 if private else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _replace(draft: Path, path: Path) -> None:
    if sys.platform == "win32":
        for _ in range(50):  # It refuses while anyone is reading the old file.
            with suppress(PermissionError):
                draft.replace(path)
                return
            time.sleep(0.1)
        draft.replace(path)
    else:
        draft.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        with suppress(OSError):  # Some network file systems cannot.
            os.fsync(folder)
        os.close(folder)


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    with atomic_file(path, private=private) as file:
        file.write(data)


def write_json(path: Path, value: object, *, private: bool = False) -> None:
    text = msgspec.json.format(msgspec.json.encode(value)) + b"\n"
    write_atomically(path, text, private=private)


def read_json[T](path: Path, kind: type[T]) -> T:
    return _read(path, lambda text: msgspec.json.decode(text, type=kind))


def read_config[T](path: Path, kind: type[T]) -> T:
    """Read a TOML file. Paths in it are relative to the file, not to the working directory."""

    def to_path(_: type, value: Any) -> Path:
        if value == "":
            raise ValueError("The path is empty")
        if not isinstance(value, str) or not value.isprintable():
            raise ValueError(
                f"Expected a path, got {value!r} (put a path with backslashes in 'single quotes')"
            )
        try:
            return path.absolute().parent / Path(value).expanduser()
        except RuntimeError:
            raise ValueError(f"{value!r} starts with the home folder of no known user") from None

    def parse(text: str) -> T:
        try:
            return msgspec.convert(tomllib.loads(text), kind, dec_hook=to_path)
        except tomllib.TOMLDecodeError as error:
            # The line itself, escaped, shows up a curly quote, a hard space or a stray backslash.
            number = re.search(r"line (\d+)", str(error))
            line = text.split("\n")[int(number[1]) - 1] if number else ""
            raise InputError(f"{path}: {error}: {line[:40]!a}") from error
        except msgspec.ValidationError as error:
            misplaced = re.search(r"unknown field `(\w+)` - at", str(error))
            if misplaced and misplaced[1] in getattr(kind, "__struct_fields__", ()):
                raise InputError(f"{path}: {error}. Move it above the first [table].") from error
            raise

    if not path.exists():
        raise InputError(f"There is no {path}. Go to its folder, or name it with --config.")
    return _read(path, parse)


def write_config(path: Path, config: object) -> Path:
    """Paths become absolute. It is private, because a broker's URL may hold a password."""

    def without_nones(table: dict[str, Any]) -> dict[str, Any]:
        return {
            key: without_nones(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if value is not None
        }

    table = msgspec.to_builtins(config, enc_hook=lambda path: str(path.absolute()))
    write_atomically(path, tomli_w.dumps(without_nones(table)).encode(), private=True)
    return path


def _read[T](path: Path, parse: Callable[[str], T]) -> T:
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise InputError(f"{path} is larger than {MAX_DOCUMENT_BYTES >> 20} MiB.")
        return parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of a config file. A misspelt key is an error, never a silent default."""
