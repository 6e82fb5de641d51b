"""A new release beside the pinned one, on the lab's own labelled photos."""

from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from fededauth_agent.config import AgentConfig
from fededauth_agent.releases import Releases
from fededauth_models.detector import THRESHOLD, Detector, differ
from fededauth_models.folders import read_folder
from fededauth_models.listing import Skipped
from fededauth_protocol.errors import InputError
from fededauth_protocol.names import Digest
from fededauth_protocol.release import Rates


class Result(msgspec.Struct, frozen=True):
    round: int
    model: Digest
    rates: Rates


class Comparison(msgspec.Struct, frozen=True):
    pinned: Result
    candidate: Result
    outcome: Literal["better", "worse", "no clear difference"]
    mended: list[str]
    """The files that only the candidate gets right."""
    spoilt: list[str]
    trained_on: int
    """How many of the photos are among the site's training images, which flatter a model."""
    skipped: tuple[Skipped, ...]


def compare(config: AgentConfig, folder: Path, which: str | None) -> Comparison:
    releases = Releases(config)
    if not releases.pins():
        raise InputError("No release is pinned yet. Pin one with: fededauth release adopt")
    both = [releases.pinned()[1:], releases.find(which)[1:]]
    if both[0][0].model == both[1][0].model:
        raise InputError(f"The release of round {both[0][0].rounds} is the pinned one already.")
    if not len(images := read_folder(folder, releases.trust.subject)):
        raise InputError(f"{folder} has no labelled photos.")
    results, right = [], []
    for release, model in both:
        readings = Detector.of(release, model, config.threads)(images.pixels)
        results.append(Result(release.rounds, release.model, readings.rates(images.labels)))
        right.append((readings.scores >= THRESHOLD) == images.labels)
    mended, spoilt = (
        sorted(images.files[row] for row in np.flatnonzero(rows))
        for rows in (right[1] & ~right[0], right[0] & ~right[1])
    )
    own = read_folder(config.images, releases.trust.subject) if config.images.exists() else None
    return Comparison(
        results[0],
        results[1],
        ("better" if len(mended) > len(spoilt) else "worse")
        if differ(len(spoilt), len(mended))
        else "no clear difference",
        mended,
        spoilt,
        len(images.rows_in(own)) if own else 0,
        images.skipped,
    )
