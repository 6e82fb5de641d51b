"""A release at work: from cropped photos to scores. No torch."""

import math
from dataclasses import dataclass
from typing import Self, get_args

import numpy as np

from fededauth_models.images import Pixels
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.release import Flaw, Rates, Release, Scoring, Share
from fededauth_protocol.tensors import Array

THRESHOLD = 0.5
"""The score from which a photo is flagged."""
FLAWS: tuple[Flaw, ...] = get_args(Flaw)
_LOGIT = len(FLAWS)
"""Its column in the model's output: after the flaws', and before the heat map's."""

# Quarter turns, and whether it is mirrored first. Any first 2 or 4 differ as much as they can.
_VIEWS = ((0, 0), (1, 1), (2, 0), (3, 1), (0, 1), (1, 0), (2, 1), (3, 0))


@dataclass(frozen=True)
class Readings:
    logits: Array
    flaw_odds: Array
    """[image, flaw]: the log-odds of each flaw against a usable photo."""
    scoring: Scoring

    @property
    def scores(self) -> Array:
        """The probability of a counterfeit, were they as common as in the validation set."""
        return score_of(self.logits, self.scoring.temperature)

    @property
    def any_flaw(self) -> Array:
        return np.asarray(np.logaddexp.reduce(self.flaw_odds, axis=1))

    @property
    def flaws(self) -> list[Flaw | None]:
        usable = (self.any_flaw <= self.scoring.unusable) & np.isfinite(self.logits)
        likeliest = self.flaw_odds.argmax(1)
        return [None if ok else FLAWS[index] for ok, index in zip(usable, likeliest, strict=True)]

    def rates(self, labels: Array) -> Rates:
        def share(hits: Array) -> Share:
            return Share.of(int(hits.sum()), len(hits))

        by_class = [
            share(self.scores[labels == label] >= level) if (labels == label).any() else None
            for label in (0, 1)
            for level in (THRESHOLD, self.scoring.suspect)
        ]
        right = share((self.scores >= THRESHOLD) == labels)
        unassessed = share(np.array([flaw is not None for flaw in self.flaws]))
        return Rates(right, by_class[0], by_class[1], by_class[2], by_class[3], unassessed)


class Detector:
    """Several threads may call it at once."""

    def __init__(self, model: bytes, image_size: int, scoring: Scoring, threads: int = 0) -> None:
        self._model, self._scoring = OnnxModel(model, image_size, threads, vet=False), scoring
        self._side = math.isqrt(max(0, self._model.width - _LOGIT - 1))
        if not self._side or self._model.width != _LOGIT + 1 + self._side**2:
            raise PeerError("its output is not that of a detector")

    @classmethod
    def of(cls, release: Release, model: bytes, threads: int = 0) -> Self:
        try:
            return cls(model, release.image_size, release.scoring, threads)
        except PeerError as error:
            raise InputError(
                f"The release of round {release.rounds} is refused: {error}."
            ) from None

    def __call__(self, pixels: Pixels) -> Readings:
        output, scoring = self._model(pixels), self._scoring
        logits = output[:, _LOGIT].astype(float)
        # A second view for the doubtful, and the others only for those that stay very much so.
        rows, seen = np.arange(len(logits)), 1
        for views, doubt in ((2, scoring.doubt), (scoring.views, scoring.doubt / 3)):
            if seen < views <= scoring.views:
                rows = rows[np.abs(logits[rows]) < doubt]
                turned = (_turned(pixels[rows], *view) for view in _VIEWS[seen:views])
                more = sum(self._model(one)[:, _LOGIT] for one in turned)
                logits[rows], seen = (seen * logits[rows] + more) / views, views
        return Readings(logits, output[:, :_LOGIT], scoring)

    def heat(self, image: Pixels) -> Array:
        """How much each place speaks for a counterfeit, as a mean over all eight views."""
        total = np.zeros((self._side, self._side), np.float32)
        for turns, mirrored in _VIEWS:
            cells = self._model(_turned(image[None], turns, mirrored))[0, _LOGIT + 1 :]
            upright = np.rot90(cells.reshape(total.shape), -turns)
            total += upright[::-1] if mirrored else upright
        return total / len(_VIEWS)


def score_of(logits: Array | float, temperature: float) -> Array:
    return np.asarray((1 + np.tanh(logits / temperature / 2)) / 2)


def differ(lost: int, gained: int) -> bool:
    """McNemar's test on the photos that only one of two models gets right.

    They differ by more than chance if |lost - gained| > 2 sqrt(lost + gained).
    """
    return abs(lost - gained) > 2 * math.sqrt(lost + gained)


def _turned(pixels: Pixels, turns: int, mirrored: int) -> Pixels:
    return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if mirrored else pixels, turns, (1, 2)))
