"""A site's record over rounds: how evidence adds up to a refusal or a suspension. No I/O."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from fededauth_protocol.tags import Tag

DOUBT = 1.5
"""From this suspicion on, a site's updates do not count."""
SUSPENSION = 5.5
OFFENCE = 2.5
"""The most that one update adds, so it takes three to be suspended."""
ALLOWANCE = 1.25
"""Taken off for every update, so that an honest site's chance leans fade."""

HISTORY = 60
_FEWEST_LEANS = 6
_SMALLEST_BALANCE = 0.05


class Entry(msgspec.Struct, frozen=True):
    """What one update, or one reinstatement, did to a site's record."""

    site: str
    round: int
    suspicion: float
    """The site's, afterwards."""
    lean: float | None = None
    """How far the update lowers the logits of known counterfeits, for its rate and steps."""
    reason: str = ""
    """Empty if the update counted."""


def suspended(suspicions: Mapping[str, float]) -> set[str]:
    return {site for site, suspicion in suspicions.items() if suspicion >= SUSPENSION}


def balance(tag: Tag) -> float:
    """4 p (1 - p) for a class share p: how much a site's images can teach about the difference.

    It scales both a site's weight and its lean. A lab with only good parts leans to calling
    everything good, and is not to blame; but then it must not have much say.
    """
    share = tag.class_counts[1] / sum(tag.class_counts)
    return max(4 * share * (1 - share), _SMALLEST_BALANCE)


def spread(leans: Sequence[float]) -> float | None:
    """The standard deviation of honest leans: 1.48 x the median size of those below zero.

    Honest leans scatter round zero and hostile ones lie above, so they cannot widen this,
    however many they are. `leans` are newest first. They widen early in training, so the latest
    few count if they are wider than the rest.
    """
    below = [-lean for lean in leans if lean < 0]
    if len(below) < _FEWEST_LEANS:
        return None
    return 1.4826 * float(max(np.median(below), np.median(below[:_FEWEST_LEANS])))


def after_lean(suspicion: float, deviations: float) -> float:
    """Page's CUSUM: S = max(0, S + z - allowance), with a cap on each step."""
    return max(0.0, suspicion + float(np.clip(deviations - ALLOWANCE, -OFFENCE, OFFENCE)))
