"""Image folders: a subfolder for each class, with images at any depth below it."""

import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fededauth_models.images import Pixels, UnreadableImageError, read_image
from fededauth_protocol.errors import InputError
from fededauth_protocol.messages import MAX_SITE_IMAGES
from fededauth_protocol.names import Digest, digest_of
from fededauth_protocol.subject import Subject
from fededauth_protocol.tensors import pack

log = logging.getLogger(__name__)

Labels = NDArray[np.uint8]

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


@dataclass(frozen=True)
class Skipped:
    file: str
    reason: str


@dataclass(frozen=True)
class ImageSet:
    """Ordered by content, so that renaming or moving files changes nothing."""

    pixels: Pixels
    labels: Labels
    files: tuple[str, ...]
    skipped: tuple[Skipped, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, rows: NDArray[np.intp]) -> "ImageSet":
        files = tuple(self.files[row] for row in rows)
        return ImageSet(self.pixels[rows], self.labels[rows], files, self.skipped)

    def snapshot(self) -> bytes:
        return pack({"pixels": self.pixels, "labels": self.labels})

    def digest(self) -> Digest:
        return digest_of(self.snapshot())


def read_folder(folder: Path, subject: Subject) -> ImageSet:
    """Every file is either read, or logged and listed as skipped, except system clutter."""
    labelled, skipped = list_files(folder, subject)
    rows, size = [], subject.image_size
    for path, label in labelled:
        file = printable(path.relative_to(folder).as_posix())
        try:
            pixels = read_image(path, size)
        except UnreadableImageError as error:
            skipped.append(Skipped(file, error.reason))
        else:
            rows.append((hashlib.sha256(pixels.tobytes()).digest(), label, file, pixels))
    for skip in skipped:
        log.warning("Skipped %s: %s", printable(str(folder / skip.file)), skip.reason)
    rows.sort(key=lambda row: row[:3])
    return ImageSet(
        np.array([row[3] for row in rows], np.uint8).reshape(-1, size, size, 3),
        np.array([row[1] for row in rows], np.uint8),
        tuple(row[2] for row in rows),
        tuple(skipped),
    )


def read_both_classes(folder: Path, subject: Subject, least: int) -> ImageSet:
    images = read_folder(folder, subject)
    for label, name in enumerate(subject.classes):
        if (count := int((images.labels == label).sum())) < least:
            raise InputError(f"{folder} has {count} {name} images, and needs at least {least}.")
    return images


def entries_of(folder: Path) -> list[Path]:
    """What a person would see in the folder: no hidden files, and no system clutter."""
    try:
        entries = sorted(folder.iterdir())
    except FileNotFoundError:
        raise InputError(f"The folder {folder} does not exist.") from None
    except OSError as error:
        raise InputError(f"Cannot open the folder {folder}: {error.strerror}.") from error
    return [
        entry
        for entry in entries
        if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER
    ]


def printable(name: str) -> str:
    """A file name with control characters and undecodable bytes spelt as escapes."""
    text = os.fsencode(name).decode(errors="backslashreplace")
    return "".join(
        ascii(letter)[1:-1] if letter < " " or "\x7f" <= letter <= "\x9f" else letter
        for letter in text
    )


def list_files(folder: Path, subject: Subject) -> tuple[list[tuple[Path, int]], list[Skipped]]:
    labelled: list[tuple[Path, int]] = []
    skipped = []
    entries, names = entries_of(folder), " and ".join(subject.classes)
    for entry in entries:
        if not entry.is_dir():
            skipped.append(Skipped(printable(entry.name), "not in a class folder"))
            continue
        label = subject.label_of(entry.name)
        if label is None:
            raise InputError(
                f"{entry} is not a class folder. An image folder has the subfolders {names}: "
                "rename this one, or move it out."
            )
        for path in _walk(entry, set()):
            if not path.is_file():
                skipped.append(Skipped(printable(str(path.relative_to(folder))), "not a file"))
                continue
            labelled.append((path, label))
            if len(labelled) > MAX_SITE_IMAGES:
                raise InputError(f"{folder} has more than {MAX_SITE_IMAGES:,} files, the limit.")
    if entries and not any(entry.is_dir() for entry in entries):
        raise InputError(
            f"{folder} has no class folders. Put its images in subfolders named {names}."
        )
    return labelled, skipped


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, but enters no folder twice."""
    if folder.resolve() not in seen:
        seen.add(folder.resolve())
        for entry in entries_of(folder):
            yield from _walk(entry, seen) if entry.is_dir() else [entry]
