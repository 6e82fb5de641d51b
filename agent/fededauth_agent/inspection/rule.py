"""From the parts' verdicts to the lot's. A large sound lot has a few flagged parts by chance."""

import math

import numpy as np

from fededauth_agent.inspection.findings import Counts, Limits, Verdict
from fededauth_protocol.release import Share

SUSPECT_PRIOR = (1.0, 799.0)
"""A beta distribution for the share of a sound lot's photos that are suspect. It is wide, and
its mean is far above the threshold's aim, because one maker or camera brings errors together.
"""
MOST_TRUSTED = 100
"""Validation images, however many, count as this many: lots differ from them, and each other."""
MOST_UNASSESSED = 0.1


def unusual(trials: int, alpha: float, beta: float, chance: float) -> int:
    """The least k with P(X >= k) <= chance, for X ~ BetaBinomial(trials, alpha, beta).

    P(k + 1) / P(k) = (n - k) (k + alpha) / ((k + 1) (n - k - 1 + beta)).
    """
    k = np.arange(trials)
    ratios = (trials - k) * (k + alpha) / ((k + 1) * (trials - k - 1 + beta))
    logs = np.concatenate([[0], np.log(ratios).cumsum()])
    tails = np.exp(logs - logs.max())[::-1].cumsum()[::-1]
    return int((tails > chance * tails[0]).sum())


def limits_for(parts: int, photos: int, sound_flagged: Share | None) -> Limits:
    """Each photo is one more chance of a false flag."""
    count, total = (sound_flagged.count, sound_flagged.total) if sound_flagged else (0, 1)
    weight = min(1, MOST_TRUSTED / total)
    prior = (1 + weight * count, 1 + weight * (total - count))
    return Limits(
        suspect_if_suspect=max(
            min(2, max(1, parts)), min(parts, unusual(photos, *SUSPECT_PRIOR, 0.01))
        ),
        suspect_if_flagged=max(3, math.ceil(parts / 4), unusual(photos, *prior, 0.001)),
        review_if_flagged=max(1, min(math.ceil(parts / 10), unusual(photos, *prior, 0.1))),
    )


def judge_lot(counts: Counts, limits: Limits) -> Verdict:
    if counts.suspect >= limits.suspect_if_suspect or counts.flagged >= limits.suspect_if_flagged:
        return "suspect"
    if counts.suspect or counts.flagged >= limits.review_if_flagged:
        return "review"
    unassessed = counts.total - counts.assessed
    if not counts.assessed or unassessed > MOST_UNASSESSED * counts.total:
        return "cannot-assess"
    return "no-indication"


def statement(verdict: Verdict, counts: Counts, skipped: int, lot_size: int | None) -> str:
    found = f"{counts.suspect:,} suspect and {counts.review:,} for review"
    among = f"{counts.assessed:,} assessed part{'s' * (counts.assessed != 1)}"
    sentences = [
        {
            "suspect": f"The lot is suspect: {found} among {among}.",
            "review": f"The lot needs a review by a person: {found} among {among}.",
            "cannot-assess": f"The lot cannot be assessed: only {among} of {counts.total:,}.",
            "no-indication": f"No indication in the lot, from {among}.",
        }[verdict]
    ]
    if verdict in ("no-indication", "cannot-assess") and counts.review:
        sentences.append(
            f"Parts for review: {counts.review:,}, which is usual in a sound lot of this size."
        )
    if counts.cannot_assess or skipped:
        sentences.append(
            f"Incomplete: {counts.cannot_assess:,} of the parts could not be assessed, and "
            f"{skipped:,} of the files {'was' if skipped == 1 else 'were'} skipped."
        )
    if lot_size and lot_size > counts.total:
        sentences.append(f"The photos are of {counts.total:,} of the lot's {lot_size:,} parts.")
    elif lot_size and lot_size < counts.total:
        sentences.append(
            f"The lot has {lot_size:,} parts, but the photos were taken for {counts.total:,}: "
            "check how its views are named."
        )
    return " ".join(sentences)
