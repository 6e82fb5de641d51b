"""Inspect a lot, and write its report as HTML and CSV."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import IO

import msgspec

from fededauth_agent.inspection import rule
from fededauth_agent.inspection.findings import Details, Lot, Part
from fededauth_agent.inspection.gallery import Gallery
from fededauth_agent.inspection.grouping import Grouping
from fededauth_agent.inspection.inspector import Inspector
from fededauth_agent.inspection.table import HEADER, write_csv
from fededauth_models.images import Photo
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import atomic_file

MOST_ROWS = 2000
"""Of a table in the HTML report. The CSV has them all."""

_MARKS = {"report": b'name="generator" content="FedEDAuth', "table": HEADER}


def run_inspection(
    inspector: Inspector,
    folder: Path,
    details: Details,
    grouping: Grouping,
    take: Callable[[Part], None],
    report: Path | None = None,
    table: Path | None = None,
) -> Lot:
    """Parts wait on disk for the lot's verdict, so memory does not grow with the lot."""
    if report and table and report.resolve() == table.resolve():
        raise InputError(f"The report and the CSV cannot both be {report}.")
    with ExitStack() as stack:
        page = report and stack.enter_context(atomic_file(_free(report, "report")))
        sheet = table and stack.enter_context(atomic_file(_free(table, "table")))
        spool = stack.enter_context(tempfile.TemporaryFile()) if page or sheet else None
        gallery = Gallery()

        def keep(part: Part, photos: list[Photo]) -> None:
            take(part)
            if spool:
                spool.write(msgspec.json.encode(part) + b"\n")
            if page:
                gallery.add(part, photos)

        lot = inspector.inspect(folder, details, grouping, keep)
        if spool and sheet:
            write_csv(sheet, lot, _parts_in(spool))
        if spool and page:
            gallery.finish(inspector.detector)
            _write_html(page, lot, _parts_in(spool), gallery)
        return lot


def _free(path: Path, kind: str) -> Path:
    """An earlier report may be replaced. A photo or a list of labels may not."""
    if path.suffix.lower() in (".pdf", ".doc", ".docx", ".xls", ".xlsx"):
        raise InputError(
            f"Name {path} otherwise: a report is HTML, which a browser prints as PDF, and a table "
            "is CSV."
        )
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(8192)
        if not start or _MARKS[kind] in start:
            return path
    if path.exists():
        raise InputError(f"{path} exists, and is not an earlier inspection's. Choose another name.")
    return path


def _parts_in(spool: IO[bytes]) -> Iterator[Part]:
    spool.seek(0)
    return map(msgspec.json.Decoder(Part).decode, spool)


def _write_html(file: IO[bytes], lot: Lot, parts: Iterable[Part], gallery: Gallery) -> None:
    from fededauth_protocol.pages import template

    rows = ((part, view) for part in parts for view in part.views)
    text = template("fededauth_agent", "inspection.html").render(
        lot=lot,
        gallery=gallery,
        rows=list(islice(rows, MOST_ROWS)),
        more_rows=any(True for _ in rows),
        most_rows=MOST_ROWS,
        most_unassessed=rule.MOST_UNASSESSED,
    )
    file.write(text.encode())
