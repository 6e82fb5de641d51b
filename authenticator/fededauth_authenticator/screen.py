"""From a site's embeddings to a verdict. Each site is judged on its own."""

from pathlib import Path

import msgspec
import numpy as np

from fededauth_authenticator.config import Policy
from fededauth_authenticator.encoder import Encoder
from fededauth_authenticator.published import MIN_GOLDEN_PER_CLASS, Figures, Floats, PublishedScore
from fededauth_models.folders import ImageSet, Labels, read_folder
from fededauth_protocol.errors import InputError
from fededauth_protocol.names import CLASSES
from fededauth_protocol.tags import Verdict

_REJECT_FACTOR = 0.01
"""A site is rejected at this share of the false-flag rate. Between the two it goes to review."""


class Finding(msgspec.Struct, frozen=True):
    """All that the authenticator concluded. The site itself learns only the verdict."""

    verdict: Verdict
    score: float
    """Above 1 the site is flagged."""
    reasons: tuple[str, ...]
    class_counts: tuple[int, int]
    published: Figures | None = None
    notes: tuple[str, ...] = ()


class Screen:
    def __init__(self, golden: ImageSet, encoder: Encoder, policy: Policy) -> None:
        self.policy = policy
        self._published = PublishedScore(
            encoder.embed(golden.pixels), golden.labels, policy.suspicion
        )

    def judge(self, embeddings: Floats, labels: Labels) -> Finding:
        counts = (int((labels == 0).sum()), int((labels == 1).sum()))
        checked = sum(counts[label] for label in self._published.classes)
        if checked < self.policy.min_images:
            reason = f"{checked} images can be checked, and {self.policy.min_images} are needed."
            return Finding("insufficient", 0.0, (reason,), counts)
        if not (np.abs(embeddings) < 1e12).all():
            return Finding("rejected", 1e6, ("Its embeddings are not the encoder's.",), counts)
        figures = self._published.figures(embeddings, labels)
        rate = self.policy.false_flag_rate
        flag, reject = self._published.cutoffs(labels, (rate, rate * _REJECT_FACTOR))
        score = figures.suspicion / flag
        if score <= 1:
            return Finding("verified", score, (), counts, figures)
        reason = f"Its suspicion is {figures.suspicion:.3f}; honest sites stay under {flag:.3f}."
        verdict: Verdict = "rejected" if figures.suspicion > reject else "review"
        return Finding(verdict, score, (reason,), counts, figures)


def read_golden(folder: Path, image_size: int) -> ImageSet:
    golden = read_folder(folder, image_size)
    for label, name in enumerate(CLASSES):
        count = int((golden.labels == label).sum())
        if count < MIN_GOLDEN_PER_CLASS and (count or label == 0):
            raise InputError(
                f"The golden set {folder} has {count} {name} images, and needs at least "
                f"{MIN_GOLDEN_PER_CLASS}."
            )
    return golden
