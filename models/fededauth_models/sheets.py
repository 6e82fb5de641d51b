"""Columns of a CSV file, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from fededauth_protocol.errors import InputError
from fededauth_protocol.files import MAX_DOCUMENT_BYTES

FILE_COLUMN = ("file", "filename", "filepath", "path", "image", "imagename", "imagepath", "photo")
UNDECODABLE = "\ufffd"


def read_sheet(path: Path, *columns: tuple[str, ...]) -> Iterator[tuple[int, list[str]]]:
    """The line number and the wanted cells of each row. A column is given by its possible names.

    Bytes that are not UTF-8 become `UNDECODABLE`, so they do no harm in columns that nobody reads.
    """
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is larger than {MAX_DOCUMENT_BYTES >> 20} MiB.")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            if places := _find_header(path, rows, columns):
                for row in rows:
                    cells = [
                        row[at].strip().strip("\0\x1a") if at < len(row) else "" for at in places
                    ]
                    if any(cells):
                        yield rows.line_num, cells
                return
        except csv.Error as error:
            raise InputError(f"{path}, line {rows.line_num}: {error}. Is a quote open?") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
    names = " and ".join(names[0] for names in columns)
    raise InputError(f"{path} has no header row with the columns {names}.")


def _find_header(
    path: Path, rows: Iterator[list[str]], columns: tuple[tuple[str, ...], ...]
) -> list[int] | None:
    """Titles and empty rows may come before it."""
    for _, row in zip(range(50), rows, strict=False):
        cells = [re.sub(r"[\s_-]", "", cell).casefold() for cell in row]
        found = [next((name for name in names if name in cells), "") for names in columns]
        if all(found):
            if twice := [name for name in found if cells.count(name) > 1]:
                raise InputError(f"{path} has two columns named {twice[0]}. Rename one.")
            return [cells.index(name) for name in found]
    return None
