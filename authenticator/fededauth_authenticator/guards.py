"""Checks on a site that games the screen: made-up vectors, and copies."""

import numpy as np

from fededauth_authenticator.space import COARSE, Space, View
from fededauth_models.embedding import STATISTICS, STRONGEST_LINES, split
from fededauth_protocol.tensors import Array

MAX_REPEATS = 0.25
"""The share of a site's images that may be copies of its others. Copies never add weight."""
MAX_BORROWED = 0.5
"""The share that may be copies of one other site's."""

_BLOCK = 2048
_SAMPLE = 256
_COPY_DISTANCE = np.array([0.42, 0.25])
_TOO_EVEN = 0.045


def is_out_of_range(embeddings: Array) -> bool:
    """NaN, Inf, or so large that squares would overflow."""
    return not (np.abs(embeddings) < 1e9).all()


def breaks_bounds(embeddings: Array, site: View) -> bool:
    """No image gives a sketch vector longer than 1, or line strengths out of order."""
    if not site.sketches:
        return False
    statistics = split(embeddings, sketched=True)[0][:, -STATISTICS:]
    lines = statistics[:, : 2 * STRONGEST_LINES].reshape(len(site), 2, -1)
    too_long = any((np.square(sketch).sum(-1) > 1.002).any() for sketch in site.sketches.values())
    return too_long or bool((np.diff(lines) > 0.01).any())


def is_mixed(features: Array) -> bool:
    """Whether some vectors are exact blends of others, as all draws fitted to a few images are."""
    sample = features[:: 1 + len(features) // _SAMPLE][: features.shape[1] // 2].astype(np.float64)
    powers = np.linalg.eigvalsh(sample @ sample.T)
    return bool((powers < 1e-11 * powers[-1]).mean() > 0.1)


def is_too_even(space: Space, features: Array) -> bool:
    """Whether the vectors all lie at nearly one distance from their mean, in the fine directions.

    Some photos are far more unusual than others: the log of that distance varies by about 0.1.
    For draws from a Gaussian it varies by under 0.04, given enough draws and dimensions to tell.
    """
    fine = features[:: 1 + len(features) // _SAMPLE] @ space.whitener[:, COARSE:]
    if len(fine) < 40 or fine.shape[1] < 256:
        return False
    return bool(np.log(np.linalg.norm(fine - fine.mean(0), axis=1) + 1e-9).std() < _TOO_EVEN)


def copy_limits(golden: Array) -> Array:
    """For each kind of fingerprint, the cosine above which two images count as one.

    1 - cosine must be under a share of its median between a golden image and its nearest other.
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
    return np.asarray((_nearest(fingerprints, others) > limits).any(1))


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
                diagonal = np.arange(cosines.shape[1])
                cosines[:, diagonal, diagonal] = -1
            best[rows] = np.maximum(best[rows], cosines.max(2).T)
    return best
