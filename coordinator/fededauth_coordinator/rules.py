"""The aggregation rules, as pure functions over arrays."""

from collections.abc import Iterable, Sequence

import numpy as np

from fededauth_protocol.tensors import Array, Tensors

_CACHED_VALUES = 1 << 16


def weighted_mean(
    updates: Iterable[Iterable[tuple[str, Array]]], weights: Sequence[float]
) -> Tensors:
    """FedAvg: sum(w_i x_i) / sum(w_i), holding one tensor of one x_i at a time."""
    mean: Tensors = {}
    for update, share in zip(
        updates, np.divide(weights, sum(weights), dtype=np.float32), strict=True
    ):
        for name, tensor in update:
            if name in mean:
                mean[name] += share * tensor
            else:
                mean[name] = share * tensor
    return mean


def trimmed_mean(stack: Array, trim: int) -> Array:
    """For each coordinate, the mean without the `trim` lowest and `trim` highest values."""
    columns = stack.reshape(len(stack), -1)
    mean, kept = np.empty(columns.shape[1], stack.dtype), len(stack) - 2 * trim
    shares = np.full(kept, 1 / kept, stack.dtype)
    for piece in _in_cache(columns):
        rows = columns[:, piece].T.copy()  # NumPy sorts a contiguous row with vector instructions.
        rows.sort()
        mean[piece] = rows[:, trim : trim + kept] @ shares
    return mean.reshape(stack.shape[1:])


def median(stack: Array) -> Array:
    return trimmed_mean(stack, (len(stack) - 1) // 2)


def krum(stacks: Iterable[Array], hostile: int) -> int:
    """The update with the least summed squared distance to its n - f - 2 nearest others.

    `stacks` gives the updates piece by piece, each piece as [n, ...].
    """
    flat = (stack.reshape(len(stack), -1) for stack in stacks)
    pieces = (one[:, piece].astype(np.float64) for one in flat for piece in _in_cache(one))
    products = np.asarray(sum(piece @ piece.T for piece in pieces))
    lengths = np.diag(products)
    distances = lengths[:, None] + lengths[None, :] - 2 * products
    nearest = np.sort(distances, axis=1)[:, 1 : len(distances) - hostile - 1]
    return int(nearest.sum(1).argmin())


def _in_cache(columns: Array) -> list[slice]:
    width = max(64, _CACHED_VALUES // len(columns))
    return [slice(start, start + width) for start in range(0, columns.shape[1], width)]
