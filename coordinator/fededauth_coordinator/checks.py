"""What no honest update can exceed. The bounds follow from the recipe, so they need no history."""

import math

import numpy as np

from fededauth_models.deltas import STATISTICS_KEPT, is_statistic
from fededauth_models.muon import PACE
from fededauth_protocol.messages import Recipe
from fededauth_protocol.tensors import Array, Tensors

MARGIN = 1.5
MAX_STATISTICS_SHIFT = 1.0
"""Honest sites stay under 0.3, with a camera unlike all others too."""
_SMALLEST_VARIANCE = 1e-3
_ROUNDING = 1e-6


def implausible(delta: Tensors, weights: Tensors, recipe: Recipe) -> str | None:
    """Why training by `recipe` cannot have given `delta`, if so."""
    return _too_large(delta, recipe) or _false_statistics(delta, weights, recipe)


def _too_large(delta: Tensors, recipe: Recipe) -> str | None:
    bound = MARGIN * recipe.reach + _ROUNDING * recipe.steps
    for name, change in delta.items():
        if not is_statistic(name) and (excess := _pace(change) / bound) > 1:
            return f"its {name} is {excess:.1f} times as large as the recipe allows"
    return None


def _pace(change: Array) -> float:
    """The size of a change, in a norm in which a training step is at most about the rate.

    For Adam that is the root mean square. For Muon it is the largest singular value, which also
    exposes a change that is small in every weight but all in one direction.
    """
    if change.ndim < 4:
        return _root_mean_square(change)
    matrix = change.reshape(len(change), -1)
    largest = math.sqrt(np.linalg.eigvalsh(matrix @ matrix.T)[-1])
    return largest / (PACE * math.sqrt(max(matrix.shape)))


def _false_statistics(delta: Tensors, weights: Tensors, recipe: Recipe) -> str | None:
    """A variance can only decay so fast, and no camera moves all layers by several deviations."""
    shifts = []
    for name in filter(lambda name: name.endswith("running_var"), weights):
        old = weights[name]
        new = old + delta[name]
        if (new < 0.99 * STATISTICS_KEPT**recipe.steps * old - 1e-6 * (1 + old)).any():
            return f"its {name} fell faster than BatchNorm lets it"
        old, new = old + _SMALLEST_VARIANCE, new + _SMALLEST_VARIANCE
        shifts += [np.log(new / old), delta[name.replace("_var", "_mean")] / np.sqrt(old + new)]
    if (shift := _root_mean_square(np.concatenate(shifts))) > MAX_STATISTICS_SHIFT:
        return f"its BatchNorm statistics are {shift:.1f} deviations from the model's"
    return None


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
