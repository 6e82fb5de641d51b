"""How the model goes down to a site, and how its update comes back. No torch.

By default, large tensors travel as int8 with a scale for each output channel. Small ones, such as
BatchNorm's, are sensitive and cost little, so they stay float32. The coordinator adds a site's
change to its own float32 weights, so rounding does not pile up.
"""

import math
from collections.abc import Callable

import numpy as np

from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import Precision
from fededauth_protocol.tensors import Array, Layout, Tensors, require_layout

STATISTICS_KEPT = 0.9
"""The share of BatchNorm's running figures that survives a step: torch's default."""
_SCALE = ".scale"


def is_statistic(name: str) -> bool:
    """BatchNorm's running figures are measured, not trained."""
    return name.endswith(("running_mean", "running_var"))


def _is_large(tensor: Array) -> bool:
    return tensor.ndim == 4


def narrow(weights: Tensors) -> Tensors:
    """Float16, for the frozen weights: they travel once, and are used as they arrive."""
    return {name: t.astype(np.float16) if _is_large(t) else t for name, t in weights.items()}


def encode(tensors: Tensors, precision: Precision = "int8") -> Tensors:
    encoded = {}
    for name, tensor in tensors.items():
        if _is_large(tensor) and precision == "int8":
            scale = (np.abs(tensor).max(axis=(1, 2, 3), keepdims=True) / 127).clip(1e-30)
            encoded[name] = np.rint(tensor / scale).astype(np.int8)
            encoded[name + _SCALE] = scale
        else:
            encoded[name] = tensor
    return encoded


def decode_tensor(name: str, read: Callable[[str], Array]) -> Array:
    """One tensor as float32, so that a whole update never has to be in memory."""
    tensor = read(name)
    return tensor * read(name + _SCALE) if tensor.dtype == np.int8 else tensor


def decode(encoded: Tensors) -> Tensors:
    names = (name for name in encoded if not name.endswith(_SCALE))
    try:
        return {name: decode_tensor(name, encoded.__getitem__) for name in names}
    except KeyError, ValueError:
        raise PeerError("a tensor has no fitting scale") from None


def delta_layout(weights: Tensors, precision: Precision) -> Layout:
    layout = {}
    for name, tensor in weights.items():
        scaled = _is_large(tensor) and precision == "int8"
        layout[name] = (tensor.shape, np.dtype(np.int8 if scaled else np.float32))
        if scaled:
            layout[name + _SCALE] = ((len(tensor), 1, 1, 1), np.dtype(np.float32))
    return layout


def delta_bytes(weights: Tensors, precision: Precision) -> int:
    """The most that a packed delta can need, with room for the header."""
    layout = delta_layout(weights, precision)
    return sum(math.prod(shape) * dtype.itemsize + 256 for shape, dtype in layout.values())


def check_delta(encoded: Tensors, weights: Tensors, precision: Precision = "int8") -> None:
    """Refuse a delta that could not be added to `weights` to give a working model."""
    require_layout(encoded, delta_layout(weights, precision))
    for name, tensor in encoded.items():
        largest_step = 128 if name.endswith(_SCALE) else 1
        if tensor.dtype == np.float32 and max(tensor.max(), -tensor.min()) > 65504 / largest_step:
            raise PeerError(f"values out of range in {name}")
        if name.endswith("running_var") and (weights[name] + tensor).min() < 0:
            raise PeerError(f"negative variance in {name}")
