"""A lot's findings as CSV, in which every name and note stays text."""

import csv
import io
import re
from collections.abc import Iterable
from typing import IO

from fededauth_agent.inspection.findings import Lot, Part
from fededauth_protocol.names import date_of

_COLUMNS = ["file", "score", "verdict", "reason", "part", "part_verdict", "digest"]
_COLUMNS += ["lot", "lot_verdict", "lot_complete", "item", "lab", "operator", "note"]
_COLUMNS += ["time", "id", "model"]
HEADER = ",".join(_COLUMNS).encode()
# Where a spreadsheet would begin a formula, in any locale; or read a number or a date.
_NOT_TEXT = re.compile(
    r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])|^(?=\d[\d\s.,:/eE%+-]*$)"
)


def write_csv(file: IO[bytes], lot: Lot, parts: Iterable[Part]) -> None:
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
