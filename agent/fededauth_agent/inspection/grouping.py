"""Which photos are views of one part."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

Grouping = Literal["name", "folder", "file"]

MAX_VIEWS = 24

_SIDES = "top|topside|bottom|underside|front|back|left|right|marking|markings|leads|pins"
_NUMBERED = "view|side|angle"
_VIEW = rf"(?:{_SIDES})(?:[ _.-]?(?:{_NUMBERED}))?|(?:{_NUMBERED})(?:[ _.-]?\d\d?|[ _.-][a-z])?"
_NAMED = re.compile(rf"(?:(.*?)[ _.-]+)??\(?(?:{_VIEW})\)?(?:\.\w+)?", re.IGNORECASE)
_HINT = re.compile(f"{_SIDES}|{_NUMBERED}", re.IGNORECASE)


def group(files: list[str], grouping: Grouping) -> Iterator[tuple[str, list[str]]]:
    """Each part's name and its files. It sorts `files` in place.

    By name, `u7_top.jpg` and `u7_view2.jpg` are one part, and so are `u7/top.jpg` and
    `u7/bottom.jpg`. A bare number never makes a view: cameras number all their files.
    """

    def part_of(file: str) -> str:
        folder, _, name = file.rpartition("/")
        if grouping == "folder":
            return folder or file
        if grouping == "name" and _HINT.search(name) and (found := _NAMED.fullmatch(name)):
            return "/".join(filter(None, (folder, found[1]))) or "."
        return file

    files.sort(key=part_of)
    for part, members in groupby(files, part_of):
        views = list(members)
        if len(views) <= MAX_VIEWS:
            yield part, views
        else:  # Such as view_01.jpg to view_99.jpg, or a tray's folder: no part has so many.
            yield from ((file, [file]) for file in views)
