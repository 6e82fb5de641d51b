"""Tensors travel and rest as safetensors, and a peer's are checked before they are used."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fededauth_protocol.errors import PeerError

Array = NDArray[Any]
Tensors = dict[str, Array]
Layout = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]


def pack(tensors: Mapping[str, Array]) -> bytes:
    return safetensors.numpy.save(
        {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    )


def unpack(data: bytes) -> Tensors:
    try:
        tensors = safetensors.numpy.load(data)
    except safetensors.SafetensorError, KeyError, ValueError:
        raise PeerError("not a safetensors file of plain numbers") from None
    return dict(sorted(tensors.items()))


def layout_of(tensors: Mapping[str, Array]) -> Layout:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def require_layout(tensors: Tensors, layout: Layout) -> None:
    """Exactly these names, shapes and types, and no NaN or Inf."""
    if odd := sorted(tensors.keys() ^ layout.keys()):
        kind = "missing" if odd[0] in layout else "unexpected"
        raise PeerError(f"wrong tensors: {odd[0][:80]!r} is {kind}")
    for name, (shape, dtype) in layout.items():
        tensor = tensors[name]
        if tensor.shape != shape:
            raise PeerError(f"wrong shape: {name} is {tensor.shape}, not {shape}")
        if tensor.dtype != dtype:
            raise PeerError(f"wrong type: {name} is {tensor.dtype}, not {dtype}")
        if tensor.dtype.kind == "f" and not np.isfinite(tensor).all():
            raise PeerError(f"NaN or Inf in {name}")
