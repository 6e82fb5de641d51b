"""Sum up an image folder, with everything that is wrong in it."""

from collections import defaultdict
from pathlib import Path

import msgspec

from fededauth_models.folders import read_labelled
from fededauth_models.labelling import label_files
from fededauth_models.listing import Skipped, printable
from fededauth_protocol.subject import Subject


class Survey(msgspec.Struct, frozen=True):
    counts: dict[str, int]
    """Of readable images, by class."""
    cropped: int
    """How many show a chip on a bench. The others are used whole."""
    duplicates: list[list[str]]
    """Files with the same pixels, once read, and the same label."""
    conflicts: list[list[str]]
    """Files with the same pixels and different labels."""
    unreadable: list[Skipped]
    unlabelled: list[Skipped]
    """Files without a label, and labels without a file."""
    faults: list[str]
    """Any of these stops the folder from being used."""


def survey(folder: Path, subject: Subject) -> Survey:
    labelled = label_files(folder, subject)
    counts, cropped, unreadable = dict.fromkeys(subject.classes, 0), 0, []
    alike: dict[bytes, list[tuple[str, int]]] = defaultdict(list)
    photos = read_labelled(labelled, subject.image_size)
    for (file, label), photo in zip(labelled.files, photos, strict=True):
        if isinstance(photo, Skipped):
            unreadable.append(photo)
        else:
            counts[subject.classes[label]] += 1
            cropped += photo.corners is not None
            alike[photo.fingerprint()].append((printable(file), label))
    duplicates: list[list[str]] = []
    conflicts: list[list[str]] = []
    for files in (files for files in alike.values() if len(files) > 1):
        agree = len({label for _, label in files}) == 1
        (duplicates if agree else conflicts).append([file for file, _ in files])
    return Survey(
        counts, cropped, duplicates, conflicts, unreadable, labelled.skipped, labelled.faults
    )
