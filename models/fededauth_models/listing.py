"""The files that a person would see in a folder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fededauth_protocol.errors import InputError

MAX_DEPTH = 64

_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}
_CLUTTER |= {"system volume information", "lost+found", "icon\r"}


@dataclass(frozen=True)
class Skipped:
    file: str
    reason: str


def entries_of(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in _scan(folder))


def walk(folder: Path, limit: int) -> list[str]:
    """All that is not a folder, at any depth, as sorted paths from `folder` with slashes.

    It follows links, but enters no folder twice.
    """
    files: list[str] = []
    waiting, seen = [""], set()
    while waiting:
        prefix = waiting.pop()
        if prefix.count("/") > MAX_DEPTH:
            raise InputError(f"{folder} has folders more than {MAX_DEPTH} deep, the limit.")
        if (place := os.path.realpath(folder / prefix)) in seen:
            continue
        seen.add(place)
        below = []
        for entry in _scan(folder / prefix):
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                below.append(f"{prefix}{entry.name}/")
            else:
                files.append(prefix + entry.name)
            if len(files) > limit or len(seen) + len(waiting) + len(below) > limit + 1000:
                raise InputError(f"{folder} has more than {limit:,} files or folders, the limit.")
        waiting += sorted(below, reverse=True)
    files.sort()
    return files


def printable(name: str) -> str:
    """A file name with control characters and undecodable bytes spelt as escapes."""
    if name.isprintable():
        return name
    text = os.fsencode(name).decode(errors="backslashreplace")
    return "".join(ascii(letter)[1:-1] if _is_control(letter) else letter for letter in text)


def name_of(folder: Path) -> str:
    return printable(Path(os.path.normpath(folder.absolute())).name)


def _is_control(letter: str) -> bool:
    """Also those that turn the text after them round."""
    ranges = (("\0", "\x1f"), ("\x7f", "\x9f"), ("\u2028", "\u202e"), ("\u2066", "\u2069"))
    return any(first <= letter <= last for first, last in ranges)


def _scan(folder: Path) -> Iterator[os.DirEntry[str]]:
    """No hidden files, and no clutter of an operating system or of Office."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _CLUTTER:
                    yield entry
    except FileNotFoundError:
        raise InputError(f"The folder {folder} does not exist.") from None
    except OSError as error:
        raise InputError(f"Cannot open the folder {folder}: {error.strerror}.") from error
