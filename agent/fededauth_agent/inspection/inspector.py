"""Go through a lot's photos, part by part, and keep none of them."""

import hashlib
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from fededauth_agent.inspection import rule
from fededauth_agent.inspection.findings import Counts, Details, Lot, Model, Part, Verdict, View
from fededauth_agent.inspection.grouping import Grouping, group
from fededauth_models.detector import THRESHOLD, Detector
from fededauth_models.images import (
    NOT_AN_IMAGE,
    Photo,
    UnreadableImageError,
    opened,
    read_photo,
)
from fededauth_models.listing import Skipped, name_of, printable, walk
from fededauth_models.parallel import in_parallel
from fededauth_protocol.errors import InputError
from fededauth_protocol.release import Release

MAX_FILES = 250_000

_SEVERITY = get_args(Verdict)
_REASONS = {
    "blank": "blank, or far too dark or bright",
    "blurred": "blurred",
    "glare": "glare, or overexposed",
    "unfamiliar": "unlike the chip photos that the model knows",
}
_PAPERWORK = re.compile(
    r"\.(txt|csv|tsv|json|xml|xmp|md|log|ini|html?|pdf|docx?|xlsx?|od[st])$", re.I
)
_SCENE = 256


@dataclass
class Examined:
    """A part, unless none of its files could be read, and a photo for each of its views."""

    part: Part | None
    photos: list[Photo]
    skipped: list[Skipped]


class Inspector:
    def __init__(self, release: Release, model: bytes, threads: int = 0) -> None:
        """Each thread takes whole photos, so a result never depends on its neighbours."""
        self._release, self._threads = release, threads
        self.detector = Detector.of(release, model, threads=1)

    def inspect(
        self,
        folder: Path,
        details: Details,
        grouping: Grouping,
        take: Callable[[Part, list[Photo]], None],
    ) -> Lot:
        if not (files := walk(folder, MAX_FILES)):
            raise InputError(f"{folder} holds no files.")
        counts, skipped, digests = Counts(), list[Skipped](), hashlib.sha256()
        parts = group(files, grouping)
        for one in in_parallel(lambda part: self._examine(folder, *part), parts, self._threads):
            skipped += one.skipped
            if (part := one.part) is None:
                counts.unread += any(map(_is_photo, one.skipped))
                continue
            name = part.verdict.replace("-", "_")
            setattr(counts, name, getattr(counts, name) + 1)
            counts.photos += len(part.views) * (part.verdict != "cannot-assess")
            digests.update("".join(view.digest for view in part.views).encode())
            take(part, one.photos)
        release = self._release
        limits = rule.limits_for(counts.assessed, counts.photos, release.rates.sound_flagged)
        verdict = rule.judge_lot(counts, limits)
        return Lot(
            verdict=verdict,
            statement=rule.statement(verdict, counts, len(skipped), details.lot_size),
            complete=not (skipped or counts.cannot_assess),
            counts=counts,
            limits=limits,
            skipped=tuple(skipped),
            details=replace(details, lot=details.lot or name_of(folder)),
            id=str(uuid.uuid4()),
            time=time.time(),
            model=Model(
                *(release.federation, release.rounds, release.created, release.model),
                *(release.image_size, release.classes, release.scoring, release.rates),
            ),
            images=f"sha256:{digests.hexdigest()}",
            software=f"FedEDAuth {version('fededauth')}",
        )

    def _examine(self, folder: Path, name: str, files: list[str]) -> Examined:
        views, found = [], Examined(None, [], [])
        for file in files:
            try:
                with opened(folder / file) as stream:
                    photo = read_photo(stream, self._release.image_size)
                    stream.seek(0)
                    digest = hashlib.file_digest(stream, "sha256").hexdigest()
            except UnreadableImageError as error:
                found.skipped.append(Skipped(printable(file), error.reason))
                continue
            views.append(self._view(printable(file), f"sha256:{digest}", photo))
            found.photos.append(photo.reduced(_SCENE))
        if views:
            worst = max(views, key=lambda view: (_SEVERITY.index(view.verdict), view.score))
            verdict, reason = worst.verdict, worst.reason
            if verdict == "no-indication" and any(map(_is_photo, found.skipped)):
                verdict, reason = "cannot-assess", "one of its views cannot be read"
            part = printable(name) if name != "." else name_of(folder)
            found.part = Part(worst.file, worst.score, verdict, reason, part, tuple(views))
        return found

    def _view(self, file: str, digest: str, photo: Photo) -> View:
        readings = self.detector(photo.pixels[None])
        score, flaw = float(readings.scores[0]), readings.flaws[0]
        reason = "more than one chip" if photo.crowded else _REASONS[flaw] if flaw else None
        verdict: Verdict = "no-indication"
        if reason:
            verdict = "cannot-assess"
        elif score >= THRESHOLD:
            verdict = "suspect" if score >= self._release.scoring.suspect else "review"
        return View(file, round(score, 6), verdict, reason, digest, photo.corners)


def _is_photo(skipped: Skipped) -> bool:
    """Anything but paperwork may have been a part's photo, in a format that is not read."""
    return not (skipped.reason == NOT_AN_IMAGE and _PAPERWORK.search(skipped.file))
