"""Screen embeddings that another pipeline made, with no images and no encoder.

Our detectors rehearse on the golden images, so only the published score can be used here.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from fededauth_authenticator import guards
from fededauth_authenticator.config import Policy
from fededauth_authenticator.findings import SiteFinding
from fededauth_authenticator.published import PublishedScore
from fededauth_authenticator.reference import MIN_PER_CLASS, golden_size_needed
from fededauth_authenticator.screen import MAX_SCORE
from fededauth_models.runtime import MAX_OUTPUT_WIDTH
from fededauth_protocol.errors import InputError
from fededauth_protocol.tags import Verdict
from fededauth_protocol.tensors import Array

Embedded = tuple[ArrayLike, ArrayLike]
"""Embeddings as [image, width], and for each a label: 0 for sound, 1 for counterfeit."""

_NOTE = "The published score also flags honest labs that have one maker, or their own camera."


def screen_embeddings(
    golden: Embedded, sites: Mapping[str, Embedded], policy: Policy
) -> list[SiteFinding]:
    vectors, labels = _arrays("The golden set", golden)
    needed, counts = golden_size_needed(policy.false_flag_rate), np.bincount(labels, minlength=2)
    if len(labels) < needed or counts[0] < MIN_PER_CLASS or 0 < counts[1] < MIN_PER_CLASS:
        raise InputError(
            f"The golden set has {counts[0]} sound and {counts[1]} counterfeit embeddings. It "
            f"needs {needed}, with {MIN_PER_CLASS} of each class that it has."
        )
    if guards.is_out_of_range(vectors) or not all(
        vectors[labels == k].var(0).any() for k in {*labels}
    ):
        raise InputError("The golden set's embeddings hold NaN or Inf, or are all the same.")
    published = PublishedScore(vectors, labels, policy.suspicion)
    return [
        _judge(name, *_arrays(name, site, vectors.shape[1]), published, policy)
        for name, site in sites.items()
    ]


def _judge(
    name: str, vectors: Array, labels: Array, published: PublishedScore, policy: Policy
) -> SiteFinding:
    verdict: Verdict = "insufficient"
    figures, score = None, 0.0
    reason = f"It needs {policy.min_images} images, of classes that the golden set has."
    if guards.is_out_of_range(vectors):
        verdict, score, reason = "rejected", MAX_SCORE, "Its embeddings hold NaN or Inf."
    elif len(labels) >= policy.min_images and (figures := published.figures(vectors, labels)):
        verdict, score, reason = published.judge(figures, labels, policy.false_flag_rate)
    sound, counterfeit = np.bincount(labels, minlength=2).tolist()
    return SiteFinding(
        site=name,
        images=len(labels),
        verdict=verdict,
        score=score,
        reasons=() if verdict == "verified" else (reason,),
        class_counts=(sound, counterfeit),
        published=figures,
        p_values={},
        drivers={},
        notes=(_NOTE,),
    )


def _arrays(name: str, embedded: Embedded, width: int | None = None) -> tuple[Array, Array]:
    try:
        vectors, labels = (np.asarray(part, np.float32) for part in embedded)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: give a pair of arrays of numbers. {error}") from None
    if vectors.ndim != 2 or labels.shape != vectors.shape[:1] or not np.isin(labels, (0, 1)).all():
        raise InputError(f"{name}: give embeddings as [image, width], and a 0 or 1 for each.")
    if vectors.shape[1] != (width or vectors.shape[1]) or vectors.shape[1] > MAX_OUTPUT_WIDTH:
        wanted = width or f"at most {MAX_OUTPUT_WIDTH}"
        raise InputError(f"{name} has {vectors.shape[1]} numbers an image, and needs {wanted}.")
    return vectors, labels.astype(np.uint8)
