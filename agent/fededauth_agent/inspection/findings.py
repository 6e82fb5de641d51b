"""What an inspection comes to. These are also its JSON."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from fededauth_models.listing import Skipped
from fededauth_protocol.names import Digest, Name
from fededauth_protocol.release import Rates, Scoring

Verdict = Literal["no-indication", "cannot-assess", "review", "suspect"]
"""Least severe first."""

Text = Annotated[str, Meta(max_length=2000)]


class View(msgspec.Struct, frozen=True):
    """One photo."""

    file: str
    score: float
    """The probability of a counterfeit. It means nothing if the photo cannot be assessed."""
    verdict: Verdict
    reason: str | None
    """Why it cannot be assessed."""
    digest: Digest
    """Of the file."""
    crop: tuple[tuple[float, float], ...] | None
    """The chip's corners, as shares of the upright photo's width and height."""


class Part(msgspec.Struct, frozen=True):
    """`file` and `score` are those of the view that decides its verdict."""

    file: str
    score: float
    verdict: Verdict
    reason: str | None
    part: str
    views: tuple[View, ...]


class Details(msgspec.Struct, frozen=True, kw_only=True):
    """The operator's own words, for the record."""

    lot: Text = ""
    lot_size: Annotated[int, Meta(ge=1)] | None = None
    """How many parts the lot has, if the photos are of a sample."""
    item: Text = ""
    lab: Text = ""
    operator: Text = ""
    note: Text = ""


class Counts(msgspec.Struct):
    """Of parts, but for `photos`."""

    no_indication: int = 0
    review: int = 0
    suspect: int = 0
    cannot_assess: int = 0
    unread: int = 0
    """None of their photos could be read."""
    photos: int = 0
    """Of the assessed parts."""

    @property
    def flagged(self) -> int:
        return self.review + self.suspect

    @property
    def assessed(self) -> int:
        return self.no_indication + self.flagged

    @property
    def total(self) -> int:
        return self.assessed + self.cannot_assess + self.unread


class Limits(msgspec.Struct, frozen=True):
    """From how many parts a lot of this size gets each verdict. One suspect part means review."""

    suspect_if_suspect: int
    suspect_if_flagged: int
    review_if_flagged: int


class Model(msgspec.Struct, frozen=True):
    federation: Name
    round: int
    created: float
    digest: Digest
    image_size: int
    classes: tuple[str, ...]
    scoring: Scoring
    rates: Rates


class Lot(msgspec.Struct, frozen=True, kw_only=True):
    verdict: Verdict
    statement: str
    """The verdict in words, with all that was left out."""
    complete: bool
    """Whether every file was read, and every part assessed."""
    counts: Counts
    limits: Limits
    skipped: tuple[Skipped, ...]
    details: Details
    id: str
    time: float
    model: Model
    images: Digest
    """Of the photos' digests, one after the other in the order of the parts."""
    software: str


class Inspection(Lot, frozen=True, kw_only=True):
    parts: list[Part]
