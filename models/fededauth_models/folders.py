"""Read an image folder into memory."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fededauth_models.images import Photo, Pixels, UnreadableImageError, opened, read_photo
from fededauth_models.labelling import Labelled, label_files
from fededauth_models.listing import Skipped, printable
from fededauth_models.parallel import in_parallel
from fededauth_protocol.errors import InputError
from fededauth_protocol.names import Digest, digest_of
from fededauth_protocol.subject import Subject
from fededauth_protocol.tensors import pack

log = logging.getLogger(__name__)

Labels = NDArray[np.uint8]


@dataclass(frozen=True)
class ImageSet:
    """Ordered by content, so that renaming or moving files changes nothing."""

    pixels: Pixels
    labels: Labels
    files: tuple[str, ...]
    skipped: tuple[Skipped, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, rows: NDArray[np.intp]) -> ImageSet:
        files = tuple(self.files[row] for row in rows)
        return ImageSet(self.pixels[rows], self.labels[rows], files, self.skipped)

    def rows_in(self, other: ImageSet) -> list[int]:
        """Of the images that `other` has too."""
        theirs = {image.tobytes() for image in other.pixels}
        return [row for row, image in enumerate(self.pixels) if image.tobytes() in theirs]

    def snapshot(self) -> bytes:
        return pack({"pixels": self.pixels, "labels": self.labels})

    def digest(self) -> Digest:
        return digest_of(self.snapshot())


def read_folder(folder: Path, subject: Subject) -> ImageSet:
    """Every file is either read, or logged and listed as skipped, except system clutter."""
    labelled = label_files(folder, subject)
    labelled.require_sound()
    rows, skipped, size = [], [*labelled.skipped], subject.image_size
    for (file, label), photo in zip(labelled.files, read_labelled(labelled, size), strict=True):
        if isinstance(photo, Skipped):
            skipped.append(photo)
        else:
            rows.append((photo.fingerprint(), label, printable(file), photo.pixels))
    for skip in skipped:
        log.warning("Skipped %s: %s", printable(str(labelled.root / skip.file)), skip.reason)
    rows.sort(key=lambda row: row[:3])
    return ImageSet(
        np.array([row[3] for row in rows], np.uint8).reshape(-1, size, size, 3),
        np.array([row[1] for row in rows], np.uint8),
        tuple(row[2] for row in rows),
        tuple(skipped),
    )


def read_labelled(labelled: Labelled, size: int) -> Iterator[Photo | Skipped]:
    def read(file: str) -> Photo | Skipped:
        try:
            with opened(labelled.root / file) as stream:
                return read_photo(stream, size).reduced(size)
        except UnreadableImageError as error:
            return Skipped(printable(file), error.reason)

    batches = (labelled.files[start : start + 8] for start in range(0, len(labelled.files), 8))
    return chain.from_iterable(in_parallel(lambda batch: [read(one) for one, _ in batch], batches))


def read_both_classes(folder: Path, subject: Subject, least: int) -> ImageSet:
    images = read_folder(folder, subject)
    for label, name in enumerate(subject.classes):
        if (count := int((images.labels == label).sum())) < least:
            raise InputError(f"{folder} has {count} {name} images, and needs at least {least}.")
    return images
