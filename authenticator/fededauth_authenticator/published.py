"""The published suspicion score, S = w_F F^p + w_M M + w_C C, with a calibrated cut-off.

Taken literally the method calls every honest embedding an outlier: with fewer golden images than
dimensions, the covariance is singular and fits its own images far too well. So it is shrunk, and
the outlier threshold comes from images that were held out of the fit.
"""

import warnings
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.covariance import ledoit_wolf_shrinkage

from fededauth_authenticator.config import REJECT_FACTOR, Suspicion
from fededauth_authenticator.findings import Figures
from fededauth_models.folders import Labels
from fededauth_protocol.tags import Verdict

Floats = NDArray[np.floating]

_MAX_GOLDEN_PER_CLASS = 1000  # More would slow every verdict, and sharpen it little.
_FOLDS = 10
_DRAWS = 2000
_CLUSTER_DIMENSIONS = 32
_CLUSTER_SIZES = (5, 10, 20, 50)
_CLUSTER_DRAWS = 15
_MIN_CLUSTER = 5
_PURITY = 0.8


class Gaussian:
    """Mean, and covariance (1 - r) S + r (tr S / D) I, kept as the sample's own few axes."""

    def __init__(self, sample: Floats, shrinkage: float) -> None:
        self.mean = sample.mean(0)
        centred = sample - self.mean
        squares, vectors = np.linalg.eigh((centred @ centred.T).astype(np.float64))
        kept = np.flatnonzero(squares > squares[-1] * 1e-6)[::-1]
        self.axes = ((vectors[:, kept] / np.sqrt(squares[kept])).T.astype(np.float32)) @ centred
        variances = squares[kept] / len(sample)
        self._floor = max(shrinkage * variances.sum() / sample.shape[1], 1e-12)
        self._variances = (1 - shrinkage) * variances + self._floor

    def mahalanobis(self, points: Floats) -> Floats:
        """sqrt((x - mean)' inverse(covariance) (x - mean)) for each point."""
        centred = points - self.mean
        along = np.square(centred @ self.axes.T, dtype=np.float64)
        across = (np.square(centred, dtype=np.float64).sum(1) - along.sum(1)).clip(0)
        distances: Floats = np.sqrt((along / self._variances).sum(1) + across / self._floor)
        return distances


def micro_cluster(golden: Floats, site: Floats) -> float:
    """C for one class, from 2-means on both sets, each set weighing the same in all.

    A cluster is suspicious when it is mostly the site's (80% of its weight), compact (tighter
    than the golden set) and far (its centre at least half the golden radius from the golden
    mean). Its strength is purity x share of the site's images x distance / radius.
    """
    if len(site) < _MIN_CLUSTER:
        return 0.0
    weights = np.repeat([1 / len(golden), 1 / len(site)], [len(golden), len(site)])
    with warnings.catch_warnings(action="ignore"):
        clusters = KMeans(2, n_init=2, random_state=0).fit_predict(
            np.concatenate([golden, site]), sample_weight=weights
        )
    radius, strength = _radius(golden), 0.0
    for cluster in (0, 1):
        members = site[clusters[len(golden) :] == cluster]
        if len(members) >= _MIN_CLUSTER:
            share = len(members) / len(site)
            purity = share / weights[clusters == cluster].sum()
            distance = np.linalg.norm(members.mean(0) - golden.mean(0)) / radius
            if purity >= _PURITY and _radius(members) < radius and distance >= 0.5:
                strength = max(strength, float(purity * share * distance))
    return strength


def _radius(points: Floats) -> float:
    """The root mean square distance from the mean."""
    return max(float(np.sqrt(points.var(0, dtype=np.float64).sum())), 1e-12)


class ClassReference:
    """What the golden set says of one class."""

    def __init__(self, golden: Floats, percentile: float) -> None:
        random = np.random.default_rng(0)
        golden = random.permutation(golden)[:_MAX_GOLDEN_PER_CLASS]
        shrinkage = max(float(ledoit_wolf_shrinkage(golden)), 0.01)
        self._gaussian = Gaussian(golden, shrinkage)
        self._radius = _radius(golden)
        held_out = np.empty(len(golden))
        for fold in np.array_split(np.arange(len(golden)), _FOLDS):
            rest = Gaussian(np.delete(golden, fold, axis=0), shrinkage)
            held_out[fold] = rest.mahalanobis(golden[fold])
        self.threshold = float(np.percentile(held_out, percentile))
        self._is_outlier = (held_out > self.threshold).astype(np.float32)
        self._coordinates = (golden - self._gaussian.mean) @ self._gaussian.axes.T
        self._leading = self._coordinates[:, :_CLUSTER_DIMENSIONS]

    @cached_property
    def _honest_clusters(self) -> dict[int, list[float]]:
        random = np.random.default_rng(0)
        return {
            size: [
                micro_cluster(shuffled[size:], shuffled[:size])
                for shuffled in (random.permutation(self._leading) for _ in range(_CLUSTER_DRAWS))
            ]
            for size in _CLUSTER_SIZES
            if size <= len(self._leading) // 2
        }

    def measure(self, site: Floats) -> tuple[float, float, float]:
        """Outliers, M and C. M is in golden radii, so that it means the same for any encoder."""
        centred = site - self._gaussian.mean
        return (
            float((self._gaussian.mahalanobis(site) > self.threshold).sum()),
            float(np.linalg.norm(centred.mean(0, dtype=np.float64)) / self._radius),
            micro_cluster(self._leading, centred @ self._gaussian.axes[:_CLUSTER_DIMENSIONS].T),
        )

    def draw_honest(self, size: int, random: np.random.Generator) -> Floats:
        """`measure` for many honest sites of this size, as [3, draws].

        Each draw first reweights the golden images (a Bayesian bootstrap), since they are only a
        sample of honest data. Without that, every large honest site would look shifted.
        """
        population = random.dirichlet(np.ones(len(self._is_outlier)), _DRAWS)
        counts = random.multinomial(size, population).astype(np.float32)
        shifts = np.linalg.norm(counts @ self._coordinates, axis=1) / (size * self._radius)
        nearest = min(self._honest_clusters, key=lambda known: abs(np.log(known / size)))
        clusters = random.choice(self._honest_clusters[nearest], _DRAWS) * (size >= _MIN_CLUSTER)
        return np.stack([counts @ self._is_outlier, shifts, clusters])


class PublishedScore:
    """Judges the classes that the golden set has. A site's other images are left out."""

    def __init__(self, golden: Floats, labels: Labels, settings: Suspicion) -> None:
        self._settings = settings
        self.classes = {
            int(label): ClassReference(golden[labels == label], settings.percentile)
            for label in np.unique(labels)
        }

    def figures(self, embeddings: Floats, labels: Labels) -> Figures | None:
        if not (counts := self._counts(labels)):
            return None
        measured = [self.classes[label].measure(embeddings[labels == label]) for label in counts]
        return Figures(*map(float, self._combine(np.array(measured), sum(counts.values()))))

    def judge(self, figures: Figures, labels: Labels, rate: float) -> tuple[Verdict, float, str]:
        """The verdict, the score, and the reason for any verdict but `verified`."""
        flag, reject = self.cutoffs(labels, (rate, rate * REJECT_FACTOR))
        found = figures.suspicion
        reason = f"Its suspicion is {found:.3f}; honest sites stay under {flag:.3f}."
        verdict: Verdict = (
            "rejected" if found > reject else "review" if found > flag else "verified"
        )
        return verdict, found / flag, reason

    def cutoffs(self, labels: Labels, rates: tuple[float, ...]) -> list[float]:
        """The S that honest sites with these class counts exceed at each rate.

        A gamma curve with the draws' first three moments reaches further into the tail than the
        draws themselves.
        """
        counts = self._counts(labels)
        random = np.random.default_rng(list(counts.values()))
        draws = [self.classes[label].draw_honest(size, random) for label, size in counts.items()]
        honest = self._combine(np.array(draws), sum(counts.values()))[-1]
        skew = max(stats.skew(honest), 0) if honest.std() else 0
        curve = stats.pearson3(skew, honest.mean(), max(honest.std(), 1e-9))
        return [float(curve.isf(rate)) for rate in rates]

    def _counts(self, labels: Labels) -> dict[int, int]:
        counts = {label: int((labels == label).sum()) for label in self.classes}
        return {label: count for label, count in counts.items() if count}

    def _combine(self, by_class: Floats, images: int) -> tuple[Floats, Floats, Floats, Floats]:
        """F, M, C and S from [class, 3, ...]."""
        outliers = by_class[:, 0].sum(0) / images
        shift, cluster = by_class[:, 1].mean(0), by_class[:, 2].mean(0)
        weights = self._settings
        suspicion = (
            weights.outlier_weight * outliers**weights.exponent
            + weights.shift_weight * shift
            + weights.cluster_weight * cluster
        )
        return outliers, shift, cluster, suspicion
