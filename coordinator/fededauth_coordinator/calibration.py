"""Give a trained classifier what inspection needs: a gate for unusable photos, and thresholds."""

import warnings

import numpy as np
from msgspec.structs import replace
from scipy import optimize
from sklearn.linear_model import LogisticRegression

from fededauth_coordinator import mishaps
from fededauth_models.classifier import Classifier
from fededauth_models.detector import FLAWS, Detector, Readings, score_of
from fededauth_models.folders import ImageSet
from fededauth_models.graph import FEATURES, backbone, with_gate
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.release import Scoring, Views
from fededauth_protocol.tensors import Array

DOUBT = 6.0
"""About the logit of a typical sound photo. Past a third of it, views seldom change the sign."""
SUSPECT_DEVIATIONS = 3.7
"""One sound part in 10,000 lies so far above the median, if their logits' tail is normal."""
LEAST_SUSPECT, MOST_CAUGHT = 0.95, 0.6
"""Of the counterfeits. That tail is not normal: a few sound parts have real scratches or dirt,
too few for a validation set to show, and each sends its lot to review."""
LEAST_UNUSABLE, MOST_REFUSED = 1.0, 0.025
_FEWEST, _MOST = 40, 200
_MIX = {"blank": 0.4, "blurred": 1.2, "glare": 0.6, "unfamiliar": 1.6}
"""Examples of each flaw, for each usable photo."""
_FAR = 1.5
"""Times the distance of the furthest usable example."""


def export(
    network: Classifier, watched: ImageSet, random: np.random.Generator, threads: int
) -> bytes:
    """The gate is a logistic regression that tells the watched images from spoilt copies."""
    pixels = watched.pixels[random.permutation(len(watched))[:_MOST]]
    model, count = backbone(network, pixels), max(len(pixels), _FEWEST)
    groups = [np.concatenate([pixels, mishaps.reshoot(pixels, count, mishaps.usable, random)])]
    for flaw in FLAWS:
        change = mishaps.MISHAPS[flaw]
        groups.append(mishaps.reshoot(pixels, round(_MIX[flaw] * count), change, random))
    kinds = np.repeat(range(len(groups)), [len(group) for group in groups])
    run = OnnxModel(model, pixels.shape[1], threads)
    features = run(np.concatenate(groups))[:, :FEATURES].astype(float)
    mean, scale = features.mean(0), features.std(0) + 0.01
    with warnings.catch_warnings(action="ignore"):
        fit = LogisticRegression(C=0.1, max_iter=300).fit((features - mean) / scale, kinds)
    weight = ((fit.coef_[1:] - fit.coef_[0]) / scale).T
    bias = fit.intercept_[1:] - fit.intercept_[0] - mean @ weight
    usable = features[kinds == 0]
    centre, spread = usable.mean(0), usable.std(0) + 0.1
    furthest = np.linalg.norm((usable - centre) / spread, axis=1).max()
    return with_gate(model, weight, bias, centre, spread * _FAR * max(furthest, 1))


def calibrate(
    model: bytes, images: ImageSet, views: Views, threads: int
) -> tuple[Scoring, Readings]:
    scoring = Scoring(views, DOUBT, temperature=1, suspect=1, unusable=0)
    readings = Detector(model, images.pixels.shape[1], scoring, threads)(images.pixels)
    temperature = fit_temperature(readings.logits, images.labels)
    sound, counterfeit = (readings.logits[images.labels == label] for label in (0, 1))
    least = max(suspect_logit(sound), float(np.quantile(counterfeit, 1 - MOST_CAUGHT)))
    scoring = replace(
        scoring,
        temperature=temperature,
        suspect=max(LEAST_SUSPECT, float(score_of(least, temperature))),
        unusable=max(LEAST_UNUSABLE, float(np.quantile(readings.any_flaw, 1 - MOST_REFUSED))),
    )
    return scoring, Readings(readings.logits, readings.flaw_odds, scoring)


def fit_temperature(logits: Array, labels: Array) -> float:
    """The one with the least log-loss. It is at least 1: few images cannot show more certainty."""
    margins = logits * (2.0 * labels - 1)
    best = optimize.minimize_scalar(
        lambda temperature: np.logaddexp(0, -margins / temperature).mean(), bounds=(1, 20)
    )
    return round(float(best.x), 3)


def suspect_logit(sound: Array) -> float:
    """median + `SUSPECT_DEVIATIONS` x the root mean square of what lies above the median.

    The top 2.5% are first brought down to the next, so that a wrong label does little harm.
    """
    median = np.median(sound)
    above = np.minimum(sound, np.quantile(sound, 0.975, method="lower")) - median
    return float(median + SUSPECT_DEVIATIONS * np.sqrt(2 * np.square(above.clip(0)).mean()))
