"""Inspect a lot, and write its report as HTML and CSV."""

import csv
import io
import re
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
from fededauth_models.images import Photo
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import atomic_file
from fededauth_protocol.names import date_of

MOST_ROWS = 2000
"""Of a table in the HTML report. The CSV has them all."""

_COLUMNS = (
    *("file", "score", "verdict", "reason", "part", "part_verdict", "digest"),
    *(
        "lot",
        "lot_verdict",
        "lot_complete",
        "item",
        "lab",
        "operator",
        "note",
        "time",
        "id",
        "model",
    ),
)
_MARKS = {"report": b'name="generator" content="FedEDAuth', "table": ",".join(_COLUMNS).encode()}
# Where a spreadsheet would begin a formula, in any locale; or read a number or a date.
_NOT_TEXT = re.compile(
    r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])|^(?=\d[\d\s.,:/eE%+-]*$)"
)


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
            _write_csv(sheet, lot, _parts_in(spool))
        if spool and page:
            gallery.finish(inspector.detector)
            _write_html(page, lot, _parts_in(spool), gallery)
        return lot


def _free(path: Path, kind: str) -> Path:
    """An earlier report may be replaced. A photo or a list of labels may not."""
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


def _write_csv(file: IO[bytes], lot: Lot, parts: Iterable[Part]) -> None:
    """A row for each file. The byte order mark makes Excel read it as UTF-8."""

    def text(*values: str | None) -> list[str]:
        return [_NOT_TEXT.sub(r"\g<0>'", value or "") for value in values]

    about = lot.details
    shared = [*text(about.lot), lot.verdict, "yes" if lot.complete else "no"]
    shared += text(about.item, about.lab, about.operator, about.note)
    shared += [date_of(lot.time), lot.id, lot.model.digest]
    stream = io.TextIOWrapper(file, "utf-8-sig", newline="")
    rows = csv.writer(stream)
    rows.writerow(_COLUMNS)
    for part in parts:
        for view in part.views:
            name, reason, group = text(view.file, view.reason or part.reason, part.part)
            score = "" if view.reason else f"{view.score:.6f}"
            own = [name, score, view.verdict, reason, group, part.verdict, view.digest]
            rows.writerow(own + shared)
    for skipped in lot.skipped:
        name, reason = text(skipped.file, skipped.reason)
        rows.writerow([name, "", "skipped", reason, "", "", "", *shared])
    stream.detach()
