"""A site's photos as a tag covers them, and their embeddings."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import safe_open

from fededauth_models.images import Pixels
from fededauth_protocol.tensors import Array

_PIECE = 128


class Snapshot:
    """Reads only the images that are asked for: a round takes a few hundred of up to 100,000."""

    def __init__(self, path: Path) -> None:
        file = safe_open(path, "numpy")
        self.labels: Array = file.get_tensor("labels")
        self._pixels = file.get_slice("pixels")

    def __getitem__(self, rows: Array) -> Pixels:
        return np.concatenate([self._pixels[row : row + 1] for row in rows.tolist()])

    def digests(self) -> list[bytes]:
        rows = range(len(self.labels))
        return [hashlib.sha256(self._pixels[row : row + 1].tobytes()).digest() for row in rows]


def embed_new(
    snapshot: Snapshot,
    earlier: tuple[Snapshot, Array] | None,
    width: int,
    embed: Callable[[Pixels], Array],
) -> Array:
    """Photos that an earlier snapshot had keep their embeddings."""
    known = dict(zip(earlier[0].digests(), earlier[1], strict=True)) if earlier else {}
    embeddings, new = np.empty((len(snapshot.labels), width), np.float32), []
    for row, digest in enumerate(snapshot.digests()):
        if digest in known:
            embeddings[row] = known[digest]
        else:
            new.append(row)
    for start in range(0, len(new), _PIECE):
        rows = np.array(new[start : start + _PIECE])
        embeddings[rows] = embed(snapshot[rows])
    return embeddings
