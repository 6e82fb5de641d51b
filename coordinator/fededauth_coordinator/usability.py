"""Teach a release to refuse photos that cannot be assessed."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LogisticRegression

from fededauth_coordinator import mishaps
from fededauth_models.classifier import Classifier
from fededauth_models.detector import FLAWS
from fededauth_models.graph import Graph
from fededauth_models.images import Pixels
from fededauth_models.looks import CONTENT, EXPOSURE, looks_model
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.tensors import Array

_FEWEST = 40
_COPIES = 3
_MIX = {"blank": 1, "blurred": 3, "glare": 1.2, "unfamiliar": 4}
"""Usable copies, and examples of each flaw, for each photo."""
_EXPOSURE_WEIGHT = 3
_FOLDS = 4
_STRANGE, _STEEPNESS = 1.8, 5
"""The log-odds that a photo is unfamiliar are _STEEPNESS (its strangeness - _STRANGE)."""


def add_flaw_odds(
    graph: Graph, pretrained: Classifier, pixels: Pixels, random: Generator, threads: int
) -> str:
    """The log-odds of each of the `FLAWS`, learnt from usable photos and from spoilt copies.

    A logistic regression gives the odds of all but the last, which come from `Strangeness`. It
    also shares out their sum, because a blank photo is strange too, but is to be called blank.
    """
    count = max(len(pixels), _FEWEST)
    usable = mishaps.reshoot(pixels, _COPIES * count, mishaps.usable, random)
    groups = [np.concatenate([pixels, usable])]
    for flaw in FLAWS:
        change = mishaps.MISHAPS[flaw]
        groups.append(mishaps.reshoot(pixels, round(_MIX[flaw] * count), change, random))
    kinds = np.repeat(range(len(groups)), [len(group) for group in groups])
    model = looks_model(pretrained, np.concatenate([group[:8] for group in groups]))
    run = OnnxModel(model.SerializeToString(), graph.size, threads)
    features = run(np.concatenate(groups)).astype(float)
    emphasis = np.ones(features.shape[1])
    emphasis[EXPOSURE] = _EXPOSURE_WEIGHT
    chips, others = features[kinds == 0, CONTENT], features[kinds == len(FLAWS), CONTENT]
    strangeness = Strangeness.fit(chips, np.arange(len(chips)) % len(pixels), others)

    add, looks = graph.add, graph.include(model)
    odds = add("Gemm", looks, *_regression(features, kinds, 0.03, emphasis))
    strange = strangeness.add_to(graph, add("Slice", looks, [CONTENT.start], [CONTENT.stop], [1]))
    unfamiliar = add("Mul", add("Sub", strange, _STRANGE), float(_STEEPNESS))
    each = add("Concat", add("Slice", odds, [0], [-1], [1]), unfamiliar, axis=1)
    return add("Add", add("ReduceLogSumExp", each, [1]), add("LogSoftmax", odds))


@dataclass(frozen=True)
class Strangeness:
    """How unlike a chip photo some features are: the mean of two z-scores.

    The Mahalanobis distance from the chips finds what no generated scene is like. The log-odds of
    such a scene find what is near to the chips, as a circuit board is.
    """

    centre: Array
    whitening: Array
    weight: Array
    bias: Array
    mean: Array | float = 0.0
    deviation: Array | float = 1.0

    @classmethod
    def fit(cls, chips: Array, photos: Array, others: Array) -> Self:
        """`photos` says which chips are copies of one.

        The z-scores are among chips that a fit has not seen: its own lie far closer.
        """
        folds = (photos % _FOLDS == fold for fold in range(_FOLDS))
        unseen = np.concatenate(
            [cls(*_discriminants(chips[~held], others)).z_scores(chips[held]) for held in folds]
        )
        return cls(*_discriminants(chips, others), unseen.mean(0), unseen.std(0))

    def z_scores(self, features: Array) -> Array:
        distance = np.linalg.norm((features - self.centre) @ self.whitening, axis=1)
        both = np.column_stack([distance, features @ self.weight + self.bias])
        return np.asarray((both - self.mean) / self.deviation)

    def add_to(self, graph: Graph, features: str) -> str:
        add = graph.add
        white = add("MatMul", add("Sub", features, self.centre), self.whitening)
        odds = add("Gemm", features, self.weight, self.bias)
        both = add("Concat", add("ReduceL2", white, [1]), odds, axis=1)
        return add("ReduceMean", add("Div", add("Sub", both, self.mean), self.deviation), [1])


def _discriminants(chips: Array, others: Array) -> tuple[Array, Array, Array, Array]:
    centre, scale = chips.mean(0), chips.std(0) + 0.02
    covariance = ledoit_wolf((chips - centre) / scale)[0]
    whitening = np.linalg.cholesky(np.linalg.inv(covariance)) / scale[:, None]
    kinds = np.repeat([0, 1], [len(chips), len(others)])
    return centre, whitening, *_regression(np.concatenate([chips, others]), kinds, 0.01)


def _regression(
    features: Array, kinds: Array, freedom: float, emphasis: Array | float = 1
) -> tuple[Array, Array]:
    """The log-odds of each other kind against kind 0 are features @ weight + bias."""
    mean, scale = features.mean(0), (features.std(0) + 0.02) / emphasis
    with warnings.catch_warnings(action="ignore"):
        fit = LogisticRegression(C=freedom, max_iter=300).fit((features - mean) / scale, kinds)
    terms = np.column_stack([fit.coef_ / scale, fit.intercept_])
    terms = terms[1:] - terms[0] if len(terms) > 1 else terms
    weight = terms[:, :-1].T
    return weight, terms[:, -1] - mean @ weight
