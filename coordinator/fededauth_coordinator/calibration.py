"""Give a trained classifier what inspection needs: a gate for unusable photos, and thresholds."""

import numpy as np
from msgspec.structs import replace
from scipy import optimize

from fededauth_coordinator.usability import add_flaw_odds
from fededauth_models.classifier import Classifier
from fededauth_models.detector import Detector, Readings, score_of
from fededauth_models.folders import ImageSet
from fededauth_models.graph import Graph
from fededauth_models.scorer import scorer_model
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
_MOST, _RANGE_IMAGES = 400, 32


def export(
    network: Classifier,
    pretrained: Classifier,
    watched: ImageSet,
    random: np.random.Generator,
    threads: int,
) -> bytes:
    """The ONNX file that a `Detector` runs."""
    pixels = watched.pixels[random.permutation(len(watched))[:_MOST]]
    graph = Graph("evidence", pixels.shape[1])
    scores = graph.include(scorer_model(network, pixels[:_RANGE_IMAGES]))
    graph.add("Concat", add_flaw_odds(graph, pretrained, pixels, random, threads), scores, axis=1)
    model: bytes = graph.model().SerializeToString()
    return model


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
