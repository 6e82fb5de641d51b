"""Probes give each image evidence between 0 and 1, and ask if the site's mean is too high."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from fededauth_authenticator.alterations import Trigger
from fededauth_authenticator.detectors.interface import Evidence
from fededauth_authenticator.rehearsal import (
    COPIES,
    FOLDS,
    UNALTERED,
    Moments,
    Rehearsal,
    add_moments,
    fold_moments,
)
from fededauth_authenticator.space import View, mean_similarity
from fededauth_protocol.tensors import Array, Tensors

HONEST_LABEL_NOISE = 0.05
_FEWEST_IMAGES = 8

# Set on the tuning images of the benchmark; docs/screening.md says what that means for the rate.
RIDGE = 0.5
ALARM, SLOPE = 3.0, 3.0
SPREAD = 0.2  # Clusters and prepared cameras differ more than real makers and cameras do.
LABEL_SPREAD = 0.3  # An offset that makes one class look wrong makes the other look right.
MAX_LIKENESS = 0.06
MAX_LABEL_IMAGES = 70  # A larger site's labels are judged as strictly as this many, no more.
MIN_WEIGHT = 0.3
ODD_PARTS = 1


@dataclass(frozen=True)
class TriggerProbe:
    """Knows one family of triggers: the direction in which random ones move an embedding."""

    name: str
    reason: str
    trigger: Trigger
    copies: int = 1
    """How many times the golden set is stamped."""
    share: float = 1.0

    def prepare(self, rehearsal: Rehearsal) -> Tensors:
        model, scores = self.fit(rehearsal)
        return model | _calibrate_marks(scores, rehearsal)

    def examine(self, prepared: Tensors, site: View) -> Evidence | None:
        return _examine_marks(linear_scores(prepared, site), prepared, site)

    def fit(self, rehearsal: Rehearsal) -> tuple[Tensors, Array]:
        """A model that scores clean images near 0 and stamped ones near 1, and held-out scores."""
        if self not in rehearsal.memo:
            random = np.random.default_rng([rehearsal.seed, zlib.crc32(self.name.encode())])
            stamped = [rehearsal.stamped(self.trigger, random) for _ in range(self.copies)]
            folds = np.tile(rehearsal.folds[: rehearsal.count], self.copies)
            honest = [add_moments([*of]) for of in zip(*rehearsal.moments_by_class, strict=True)]
            positive = fold_moments(np.concatenate(stamped), folds)
            rehearsal.memo[self] = _discriminate(honest, positive, rehearsal)
        fitted: tuple[Tensors, Array] = rehearsal.memo[self]
        return fitted


@dataclass(frozen=True)
class ImageScore:
    """Any score that is higher for a suspect image. It is calibrated like a trigger probe."""

    name: str
    reason: str
    score: Callable[[View], Array]
    share: float = 1.0

    def prepare(self, rehearsal: Rehearsal) -> Tensors:
        return _calibrate_marks(self.score(rehearsal.images), rehearsal)

    def examine(self, prepared: Tensors, site: View) -> Evidence | None:
        return _examine_marks(self.score(site), prepared, site)


@dataclass(frozen=True)
class LabelProbe:
    """Evidence passes one half where an image looks more like the other class than its own."""

    name: str
    reason: str
    share: float = 1.0

    def prepare(self, rehearsal: Rehearsal) -> Tensors:
        if not rehearsal.space.known.all():
            return {}
        authentic, counterfeit = rehearsal.moments_by_class
        model, scores = _discriminate(authentic, counterfeit, rehearsal)
        low, high = (scores[rehearsal.images.labels == label].mean() for label in (0, 1))
        middle = (low + high) / 2
        link = SLOPE / max(high - low, 0.05) * np.array([[1, -middle], [-1, middle]])
        prepared = model | _calibrate(scores, link, rehearsal)
        shape = LABEL_SPREAD * np.array([[1.1, -0.9], [-0.9, 1.1]])
        return prepared | {"between": np.trace(prepared["between"]) / 2 / SPREAD * shape}

    def examine(self, prepared: Tensors, site: View) -> Evidence | None:
        values = _evidence(linear_scores(prepared, site), site.labels, prepared["link"])
        # The probe errs alike on a series of one part, and on all that a poor camera took.
        series = mean_similarity(site.fine).mean() - 2 * prepared["likeness"]
        likeness = max(0, series, 1 / MAX_LABEL_IMAGES - 1 / len(site))
        return Evidence(excess_p_value(values, site.labels, prepared, likeness), values)


def linear_scores(model: Tensors, site: View) -> Array:
    scores: Array = site.features @ model["weights"] + model["bias"]
    return scores


def excess_p_value(values: Array, labels: Array, honest: Tensors, likeness: float) -> float:
    """P(an honest site's mean evidence is this high), by the Beta law with, for class shares w,

        mean = w.m        variance = w.v (1/n + likeness) + w'Bw

    m and v are each class's honest mean and variance, and B is how class means vary from lab to
    lab. Only 1/n shrinks with size, so the small steady offset of a maker or a camera never
    condemns a large site. `likeness` makes near-identical images count as fewer. A class with
    noisier evidence weighs less: honest counterfeits carry marks that resemble triggers.
    """
    weight = np.maximum(honest["variance"].min() / honest["variance"], MIN_WEIGHT)
    shares = np.bincount(labels, minlength=2) / len(labels) * weight
    mean = shares @ honest["mean"]
    variance = shares @ (weight * honest["variance"]) * (1 / len(labels) + likeness)
    variance += shares @ honest["between"] @ shares
    size = max(mean * (1 - mean) / variance - 1, 1e-3)
    observed = np.clip((values * weight[labels]).mean(), 0, 1)
    return float(special.betaincc(mean * size, (1 - mean) * size, observed))


def _discriminate(
    negative: list[Moments], positive: list[Moments], rehearsal: Rehearsal
) -> tuple[Tensors, Array]:
    """w = inverse(covariance + RIDGE I) (mean+ - mean-), scaled to score the means 0 and 1.

    Returns the mean of the folds' models, and each image's score under the one that never saw it.
    """
    models, scores = [], np.empty(len(rehearsal.images))
    for fold in range(FOLDS):
        n0, sum0, outer0 = add_moments(negative, without=fold)
        n1, sum1, outer1 = add_moments(positive, without=fold)
        scatter = outer0 + outer1 - np.outer(sum0, sum0 / n0) - np.outer(sum1, sum1 / n1)
        scatter[np.diag_indices_from(scatter)] += RIDGE * (n0 + n1)
        gap = sum1 / n1 - sum0 / n0
        weights = linalg.cho_solve(linalg.cho_factor(scatter), gap)
        weights /= max(weights @ gap, 1e-30)
        models.append((weights, -weights @ sum0 / n0))
        rows = rehearsal.folds == fold
        scores[rows] = rehearsal.images.features[rows] @ weights + models[-1][1]
    weights, bias = (np.mean(column, 0) for column in zip(*models, strict=True))
    return {"weights": weights, "bias": np.asarray(bias)}, scores


def _evidence(scores: Array, labels: Array, link: Array) -> Array:
    """expit(a score + b), where (a, b) is the link's row for the image's label."""
    values: Array = special.expit(link[labels, 0] * scores + link[labels, 1])
    return values


def _class_rows(labels: Array) -> list[Array]:
    """For a class that the golden set lacks, the other stands in. Such images are not judged."""
    return [labels == label if label in labels else labels >= 0 for label in (0, 1)]


def _calibrate_marks(scores: Array, rehearsal: Rehearsal) -> Tensors:
    """Evidence passes one half at ALARM standard deviations above honest images of that label."""
    plain = slice(UNALTERED * rehearsal.count)
    by_class = [scores[plain][rows] for rows in _class_rows(rehearsal.images.labels[plain])]
    mean, spread = np.array([(part.mean(), part.std() + 1e-9) for part in by_class]).T
    link = SLOPE * np.stack([1 / spread, -mean / spread - ALARM], 1)
    return _calibrate(scores, link, rehearsal)


def _examine_marks(scores: Array, prepared: Tensors, site: View) -> Evidence | None:
    rows = np.flatnonzero(site.checkable)
    if len(rows) < _FEWEST_IMAGES:
        return None
    values = _evidence(scores, site.labels, prepared["link"]) * site.checkable
    rows = rows[np.argsort(values[rows])]
    # Among the least suspect half, so that a trigger on some images is not taken for a series.
    likeness = mean_similarity(site.fine[rows[: len(rows) // 2]]).mean() - prepared["likeness"]
    # An odd part is no attack, so the strongest image is left out.
    rows = rows[: len(rows) - ODD_PARTS]
    p_value = excess_p_value(
        values[rows], site.labels[rows], prepared, float(np.clip(likeness, 0, MAX_LIKENESS))
    )
    return Evidence(p_value, values)


def _calibrate(scores: Array, link: Array, rehearsal: Rehearsal) -> Tensors:
    """m, v and B for `excess_p_value`, with honest label noise allowed for.

    B is the mean product of residuals over pairs of images in one group.
    """
    labels, scores = rehearsal.images.labels[: rehearsal.count], scores.reshape(COPIES, -1)
    right, wrong = _evidence(scores, labels, link), _evidence(scores, 1 - labels, link)
    first, second = (
        (1 - HONEST_LABEL_NOISE) * right**power + HONEST_LABEL_NOISE * wrong**power
        for power in (1, 2)
    )
    # Cameras mostly soften evidence, so the unaltered copies set a floor.
    mean, square = (
        np.array([max(of[:UNALTERED, r].mean(), of[:, r].mean()) for r in _class_rows(labels)])
        for of in (first, second)
    )
    by_class = np.eye(2)[labels]

    def pair_sums(values: Array, groups: Array) -> Array:
        totals = np.eye(groups.max() + 1)[groups].T @ values
        sums: Array = totals.T @ totals - values.T @ values
        return sums

    between = [
        pair_sums(by_class * residuals[:, None], groups) / pair_sums(by_class, groups).clip(1)
        for residuals, groups in zip(first - mean[labels], rehearsal.groups, strict=True)
    ]
    # A site may have both its own maker (the unaltered copies) and its own camera (the others).
    values, vectors = np.linalg.eigh(
        np.mean(between[:UNALTERED], 0) + np.mean(between[UNALTERED:], 0)
    )
    likeness = [
        mean_similarity(rehearsal.images.fine[rows]).mean()
        for rows in rehearsal.honest_sites(40, 100)
    ]
    return {
        "likeness": np.asarray(np.mean(likeness)),
        "link": link,
        "mean": mean,
        "variance": (square - mean**2).clip(1e-9),
        "between": SPREAD * vectors * values.clip(0) @ vectors.T,
        "golden": right[0],
    }
