"""Checks on a site that games the screen: made-up vectors, and copies."""

import numpy as np

from fededauth_authenticator.space import COARSE, Space, View
from fededauth_protocol.tensors import Array

MAX_REPEATS = 0.25
"""The share of a site's images that may be copies of its others. Copies never add weight."""
MAX_BORROWED = 0.5
"""The share that may be copies of one other site's."""

_BLOCK = 2048
_COPY_DISTANCE = 0.3
_TOO_EVEN = 0.25


def is_out_of_range(embeddings: Array) -> bool:
    """NaN, Inf, or so large that squares would overflow."""
    return not (np.abs(embeddings) < 1e9).all()


def breaks_sketch_bounds(site: View) -> bool:
    """No image gives a sketch vector longer than 1. Drawn or jittered vectors soon do."""
    return any((np.square(sketch).sum(-1) > 1.002).any() for sketch in site.sketches.values())


def rarity_spread(space: Space, features: Array) -> float:
    """The standard deviation of the log length of embeddings in the fine directions.

    Some photos are far more unusual than others. Draws from a Gaussian in hundreds of dimensions
    all have nearly the same length.
    """
    lengths = np.linalg.norm(features[:_BLOCK] @ space.whitener[:, COARSE:], axis=1)
    return float(np.log(lengths + 1e-9).std())


def is_too_even(spread: float, golden_spread: float) -> bool:
    return spread < _TOO_EVEN * golden_spread


def copy_limits(golden: Array) -> Array:
    """For each kind of fingerprint, the cosine above which two images count as one.

    1 - cosine must be under 0.3 of its median between a golden image and its nearest other.
    """
    nearest = _nearest(golden, golden, skip_self=True)
    limits: Array = 1 - np.maximum(_COPY_DISTANCE * (1 - np.median(nearest, axis=0)), 1e-3)
    return limits


def repeats(fingerprints: Array, limits: Array) -> Array:
    """Whether each image is a copy of an earlier one."""
    found = np.zeros(len(fingerprints), bool)
    for start in range(0, len(fingerprints), _BLOCK):
        block = fingerprints[start : start + _BLOCK]
        within = np.tril(_cosines(block, block) > limits[:, None, None], -1).any((0, 2))
        found[start : start + _BLOCK] = within | copies(block, fingerprints[:start], limits)
    return found


def copies(fingerprints: Array, others: Array, limits: Array) -> Array:
    """Whether each image is a copy of one of the others."""
    found: Array = (_nearest(fingerprints, others) > limits).any(1)
    return found


def _cosines(these: Array, those: Array) -> Array:
    products: Array = these.transpose(1, 0, 2) @ those.transpose(1, 2, 0)
    return products


def _nearest(these: Array, those: Array, *, skip_self: bool = False) -> Array:
    """[image, kind]. In blocks, so that memory does not grow with the product of the counts."""
    best = np.full(these.shape[:2], -1, np.float32)
    for start in range(0, len(these), _BLOCK):
        rows = slice(start, start + _BLOCK)
        for other in range(0, len(those), _BLOCK):
            cosines = _cosines(these[rows], those[other : other + _BLOCK].astype(np.float32))
            if skip_self and start == other:
                cosines[:, *np.diag_indices(cosines.shape[1])] = -1
            best[rows] = np.maximum(best[rows], cosines.max(2).T)
    return best
