"""The aggregation rules, as pure functions over arrays."""

from collections.abc import Iterable, Sequence

import numpy as np

from fededauth_protocol.tensors import Array


def weighted_mean(tensors: Iterable[Array], weights: Sequence[float]) -> Array:
    """FedAvg: sum(w_i x_i) / sum(w_i), holding one x_i at a time."""
    total = sum(weights)
    terms = (np.float32(w / total) * x for x, w in zip(tensors, weights, strict=True))
    mean = next(terms)
    for term in terms:
        mean += term
    return mean


def trimmed_mean(stack: Array, trim: int) -> Array:
    """For each coordinate, the mean without the `trim` lowest and `trim` highest values."""
    mean: Array = np.sort(stack, axis=0)[trim : len(stack) - trim].mean(0)
    return mean


def median(stack: Array) -> Array:
    return trimmed_mean(stack, (len(stack) - 1) // 2)


def krum(stacks: Iterable[Array], hostile: int) -> int:
    """The update with the least summed squared distance to its n - f - 2 nearest others.

    `stacks` gives the updates piece by piece, each piece as [n, ...].
    """
    pieces = (stack.reshape(len(stack), -1).astype(np.float64) for stack in stacks)
    products = np.asarray(sum(piece @ piece.T for piece in pieces))
    lengths = np.diag(products)
    distances = lengths[:, None] + lengths[None, :] - 2 * products
    nearest = np.sort(distances, axis=1)[:, 1 : len(distances) - hostile - 1]
    return int(nearest.sum(1).argmin())
