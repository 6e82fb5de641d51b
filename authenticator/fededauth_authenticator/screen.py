"""From a site's embeddings to a verdict."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from fededauth_authenticator import guards
from fededauth_authenticator.config import REJECT_FACTOR, Policy, ScreenConfig
from fededauth_authenticator.detectors import DEFAULT_DETECTORS
from fededauth_authenticator.detectors.interface import Detector
from fededauth_authenticator.encoder import Encoder, cache_folder, load_encoder
from fededauth_authenticator.findings import Exhibits, Figures, Finding
from fededauth_authenticator.published import PublishedScore
from fededauth_authenticator.reference import Reference, code_digest, read_golden
from fededauth_authenticator.space import View
from fededauth_models.embedding import STATISTICS, split
from fededauth_models.folders import Labels
from fededauth_protocol.errors import InputError
from fededauth_protocol.names import Digest, digest_of
from fededauth_protocol.subject import Subject
from fededauth_protocol.tags import Verdict
from fededauth_protocol.tensors import Array

log = logging.getLogger(__name__)

MAX_SCORE = 99.0
_FEWEST_NEW = 10
_SAME_IMAGE = np.array([0.998, np.inf])
"""Far closer than a copy: a stamped copy of an old photo is new."""
_SHOWN_IMAGES = 10
_MAP_POINTS = 500
_FABRICATED = "Its vectors are not embeddings of images."
_SEVERITY: tuple[Verdict, ...] = ("verified", "review", "insufficient", "rejected")


@dataclass
class _Case:
    """A finding in the making. It can only get worse."""

    verdict: Verdict = "verified"
    score: float = 0.0
    reasons: list[str] = field(default_factory=list)
    drivers: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def flag(self, verdict: Verdict, reason: str, score: float) -> None:
        self.verdict = max(self.verdict, verdict, key=_SEVERITY.index)
        self.score = max(self.score, score)
        self.reasons.append(reason)

    def show(self, name: str, evidence: Array) -> None:
        rows = np.argsort(-evidence.astype(float), kind="stable")[:_SHOWN_IMAGES]
        self.drivers[name] = tuple(int(row) for row in rows if evidence[row] > 0)


class Screen:
    def __init__(
        self, reference: Reference, encoder: Encoder, policy: Policy, subject: Subject
    ) -> None:
        self.reference, self.encoder, self.policy = reference, encoder, policy
        self.subject = subject
        space = reference.space
        features = space.standardise(reference.embeddings)
        self._copy_limits = guards.copy_limits(space.fingerprints(features))
        self._golden_map = space.map(features[:_MAP_POINTS])
        self.published = PublishedScore(
            self._published_features(reference.embeddings),
            reference.golden.labels,
            policy.suspicion,
        )

    @classmethod
    def from_folder(
        cls,
        golden: Path,
        config: ScreenConfig | None = None,
        detectors: Sequence[Detector] = DEFAULT_DETECTORS,
        subject: Subject | None = None,
        state: Path | None = None,
    ) -> Self:
        config, subject = config or ScreenConfig(), subject or Subject()
        images = read_golden(golden, subject, config.policy.false_flag_rate)
        encoder = load_encoder(config.encoder, subject.image_size, state)
        detectors = detectors if config.policy.method == "detectors" else ()
        reference = Reference(images, encoder, detectors, cache_folder())
        screen = cls(reference, encoder, config.policy, subject)
        for note in screen.notes:
            log.warning(note)
        if suspects := screen.reference.suspect_images():
            listed = ", ".join(f"{file} ({name})" for file, name in list(suspects.items())[:5])
            log.warning("%d golden images deserve a second look, such as %s", len(suspects), listed)
        return screen

    @cached_property
    def policy_digest(self) -> Digest:
        """Of the settings, and of the detectors that carry them out."""
        names = [detector.name for detector, _ in self.reference.prepared]
        return digest_of(msgspec.json.encode((self.policy, names, code_digest())))

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What this screen cannot check."""
        notes = []
        if not self.reference.space.known.all():
            notes.append(
                "The golden set has no counterfeits. So labels are not checked, and images "
                "labelled counterfeit are checked only for marks that several of them share."
            )
        if idle := [one.name for one, prepared in self.reference.prepared if not prepared]:
            notes.append(f"With this golden set and encoder, not checked: {', '.join(idle)}.")
        return tuple(notes)

    def judge(
        self,
        embeddings: Array,
        labels: Labels,
        others: Iterable[tuple[str, Array]] = (),
        earlier: Array | None = None,
    ) -> tuple[Finding, Exhibits]:
        """`others` gives the fingerprints of tagged sites, which serve only to spot copies.

        `earlier` gives those behind the site's last tag. Images that are not among them are also
        screened by themselves, so that they cannot hide among the rest.
        """
        if embeddings.shape != (len(labels), self.encoder.embed.width):
            raise InputError(f"Give one embedding of {self.encoder.embed.width} for each label.")
        case, space = _Case(), self.reference.space
        if guards.is_out_of_range(embeddings):
            case.flag("rejected", _FABRICATED, MAX_SCORE)
            embeddings, labels = embeddings[:0], labels[:0]
        site = space.view(embeddings, labels)
        fingerprints = space.fingerprints(site.features)
        repeats = guards.repeats(fingerprints, self._copy_limits)
        figures, p_values = None, {}
        if len(site) < self.policy.min_images:
            reason = f"It has {len(site)} images, and needs {self.policy.min_images}."
            if not case.reasons:
                case.flag("insufficient", reason, 0)
        else:
            self._guard_vectors(case, embeddings, site, repeats)
            figures = self.published.figures(self._published_features(embeddings), labels)
            if self.policy.method == "detectors":
                new = self._new_rows(fingerprints, earlier)
                rate = self.policy.false_flag_rate / (2 if len(new) else 1)
                p_values = self._detect(case, site, np.arange(len(site)), rate)
                if not p_values:
                    case.flag("insufficient", "None of its images can be checked.", 0)
                if len(new) and case.verdict == "verified":
                    self._detect(case, space.view(embeddings[new], labels[new]), new, rate)
                    case.reasons = [f"Among its new images: {one}" for one in case.reasons]
            else:
                self._compare(case, figures, labels)
            self._guard_copies(case, repeats, fingerprints[~repeats], others)
        authentic, counterfeit = np.bincount(labels[~repeats], minlength=2).tolist()
        finding = Finding(
            verdict=case.verdict,
            score=case.score,
            reasons=tuple(case.reasons),
            class_counts=(authentic, counterfeit),
            published=figures,
            p_values=p_values,
            drivers=case.drivers,
            notes=self.notes,
        )
        shown = sorted({row for rows in case.drivers.values() for row in rows})
        points = space.map(site.features)
        sample = points[:: max(1, -(-len(points) // _MAP_POINTS))]
        return finding, Exhibits(fingerprints[~repeats], self._golden_map, sample, points[shown])

    def _guard_vectors(self, case: _Case, embeddings: Array, site: View, repeats: Array) -> None:
        distinct = site.features[~repeats]
        if guards.breaks_bounds(embeddings, site) or guards.is_mixed(distinct):
            case.flag("rejected", _FABRICATED, MAX_SCORE)
        elif guards.is_too_even(self.reference.space, distinct):
            case.flag("review", "Its vectors are too regular to be embeddings of photos.", 2)

    def _guard_copies(
        self, case: _Case, repeats: Array, fingerprints: Array, others: Iterable[tuple[str, Array]]
    ) -> None:
        if repeats.mean() > guards.MAX_REPEATS:
            reason = f"{repeats.sum()} of its {len(repeats)} images are nearly the same as others."
            case.flag("review", reason, float(repeats.mean() / guards.MAX_REPEATS))
            case.show("copies", repeats)
        for name, theirs in others:
            borrowed = np.zeros_like(repeats)
            borrowed[~repeats] = guards.copies(fingerprints, theirs, self._copy_limits)
            if (share := float(borrowed.sum() / len(fingerprints))) > guards.MAX_BORROWED:
                reason = f"{borrowed.sum()} of its images are also those of {name}."
                case.flag("review", reason, share / guards.MAX_BORROWED)
                case.show("borrowed", borrowed)
                break

    def _new_rows(self, fingerprints: Array, earlier: Array | None) -> Array:
        """None if they are too few to judge alone, or are the whole set."""
        if earlier is None:
            return np.arange(0)
        new = np.flatnonzero(~guards.copies(fingerprints, earlier, _SAME_IMAGE))
        return new if _FEWEST_NEW <= len(new) < len(fingerprints) else new[:0]

    def _detect(self, case: _Case, site: View, rows: Array, rate: float) -> dict[str, float]:
        """The rate is split among the detectors by their shares, so their errors add up to it."""
        active = [(one, prepared) for one, prepared in self.reference.prepared if prepared]
        total = sum(one.share for one, _ in active)
        p_values = {}
        for detector, prepared in active:
            if evidence := detector.examine(prepared, site):
                if not 0 <= evidence.p_value <= 1:
                    raise InputError(f"The {detector.name} detector gave p = {evidence.p_value}.")
                p_values[detector.name] = evidence.p_value
                adjusted = min(1.0, max(evidence.p_value, 1e-300) * total / detector.share)
                score = min(abs(math.log(adjusted) / math.log(rate)), MAX_SCORE)
                case.score = max(case.score, score)
                if adjusted < rate:
                    certain = adjusted < rate * REJECT_FACTOR
                    case.flag("rejected" if certain else "review", detector.reason, score)
                    by_image = np.zeros(rows[-1] + 1)
                    by_image[rows] = evidence.by_image
                    case.show(detector.name, by_image)
        return p_values

    def _compare(self, case: _Case, figures: Figures | None, labels: Labels) -> None:
        if figures is None:
            case.flag("insufficient", "None of its images can be checked.", 0)
            return
        verdict, score, reason = self.published.judge(figures, labels, self.policy.false_flag_rate)
        case.score = max(case.score, score)
        if verdict != "verified":
            case.flag(verdict, reason, score)

    def _published_features(self, embeddings: Array) -> Array:
        """The model's own features, without our additions to the encoder."""
        features, _ = split(embeddings, sketched=self.encoder.sketched)
        return features[:, :-STATISTICS] if self.encoder.sketched else features
