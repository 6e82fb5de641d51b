"""Which file of an image folder has which label: by its class folder, or by a CSV file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fededauth_models.listing import MAX_DEPTH, Skipped, printable, walk
from fededauth_models.sheets import FILE_COLUMN, UNDECODABLE, read_sheet
from fededauth_protocol.errors import InputError
from fededauth_protocol.messages import MAX_SITE_IMAGES
from fededauth_protocol.subject import Subject

SHEET = "labels.csv"
_EXTENSION = re.compile(r"\.(jpe?g|png|tiff?|bmp|webp)$", re.IGNORECASE)
_LABEL_COLUMN = ("label", "class", "category")


@dataclass
class Labelled:
    root: Path
    files: list[tuple[str, int]] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """What makes a label unknown or ambiguous. Such a folder is not used."""

    def require_sound(self) -> None:
        if self.faults:
            more = len(self.faults) - 1
            rest = f" `fededauth data check` lists {more} more such faults." if more else ""
            raise InputError(self.faults[0] + rest)


def label_files(folder: Path, subject: Subject) -> Labelled:
    """`folder` may also be a CSV file, whose paths start from its own folder."""
    is_sheet = folder.suffix.lower() == ".csv" and folder.is_file()
    found = Labelled(folder.parent if is_sheet else folder)
    files = walk(found.root, MAX_SITE_IMAGES)
    sheet = folder.name if is_sheet else next((one for one in files if one.lower() == SHEET), None)
    files = [file for file in files if file != sheet]
    listed = _read_labels(found, sheet, files, subject) if sheet else {}
    names, label_of = " and ".join(subject.classes), cache(subject.label_of)
    faults = {}
    for file in files:
        folders = file.split("/")[:-1]
        labels = {label for name in folders if (label := label_of(name)) is not None}
        if len(labels) > 1:
            where = printable(str((found.root / file).parent))
            faults[where] = f"{where} lies in folders of both classes. Rename one of them."
        elif len(labels := labels | listed.get(file, set())) > 1:
            faults[file] = (
                f"{found.root / str(sheet)} and its folders give {printable(file)} two labels."
            )
        elif labels:
            found.files.append((file, labels.pop()))
        elif sheet or not folders:
            reason = f"no label in {printable(sheet)}" if sheet else "not in a class folder"
            found.skipped.append(Skipped(printable(file), reason))
        else:
            where = printable(str((found.root / file).parent))
            faults[where] = (
                f"{where} is not a class folder. An image folder has the subfolders {names}: "
                "rename this one, or move it out."
            )
    found.faults += faults.values()
    if files and not (sheet or found.files or faults):
        found.faults.append(
            f"{folder} has no class folders. Put its images in subfolders named {names}, or list "
            f"them in {SHEET}, with the columns file and label."
        )
    return found


def _read_labels(
    found: Labelled, sheet: str, files: list[str], subject: Subject
) -> dict[str, set[int]]:
    path, matches = found.root / sheet, _matcher(files)
    labels: dict[str, set[int]] = {}
    for line, (name, word) in read_sheet(path, FILE_COLUMN, _LABEL_COLUMN):
        if not word or word.casefold() in _LABEL_COLUMN:  # Not judged yet; or the header again.
            continue
        candidates, label, fault = matches(name), subject.label_of(word), None
        if UNDECODABLE in word or (UNDECODABLE in name and len(candidates) != 1):
            fault = "it is not UTF-8 text. Save it as CSV UTF-8"
        elif label is None:
            fault = f"the label {word[:60]!r} is neither {' nor '.join(subject.classes)}"
        elif not name:
            fault = "a label has no file"
        elif len(candidates) > 1:
            fault = f"{name[:200]!r} could be {candidates[0]!r} or {candidates[1]!r}"
        elif not candidates:
            found.skipped.append(Skipped(printable(name), f"in {printable(sheet)}, but not found"))
        elif labels.setdefault(candidates[0], {label}) != {label}:
            fault = f"{name[:200]!r} has the other label further up"
        if fault:
            found.faults.append(f"{path}, line {line}: {fault}.")
    return labels


def _matcher(files: list[str]) -> Callable[[str], list[str]]:
    """The files that a cell may mean."""
    whole = set(files)

    @cache
    def index(spelling: Callable[[str], str]) -> dict[str, list[str]]:
        table = defaultdict(list)
        for file in files:
            for ending in _endings(file):
                table[spelling(ending)].append(file)
        return table

    def matches(cell: str) -> list[str]:
        name = cell.replace("\\", "/").removeprefix("./")
        spelling = _ascii if UNDECODABLE in name else _folded if _EXTENSION.search(name) else _bare
        # A full path, from wherever the sheet was made, counts by its end.
        for ending in _endings(name) if re.match(r"/|\w:/", name) else [name]:
            if found := [ending] if ending in whole else index(spelling).get(spelling(ending)):
                return found
        return []

    return matches


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.casefold())


def _bare(name: str) -> str:
    """People leave out the extension, and a spreadsheet then drops leading zeros."""
    return re.sub(r"(^|/)0+(?=\d+$)", r"\1", _EXTENSION.sub("", _folded(name)))


def _ascii(name: str) -> str:
    """Excel's plain CSV is in a code page that the file does not name."""
    return re.sub(r"[^\0-\x7f]+", "?", unicodedata.normalize("NFC", name)).lower()


def _endings(path: str) -> Iterator[str]:
    """a/b/c, b/c and c."""
    parts = path.split("/")[-MAX_DEPTH - 1 :]
    return ("/".join(parts[first:]) for first in range(len(parts)))
