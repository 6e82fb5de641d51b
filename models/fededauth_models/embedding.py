"""What the columns of an embedding hold. No torch.

An encoder made from a timm model gives

    pooled features | texture statistics | cells | profiles | angles

The last three are its sketches: small unit vectors that two images share only if they share some
fine detail. Any other encoder gives features alone.
"""

import math

import numpy as np

from fededauth_protocol.tensors import Array

STATISTICS = 72
STRONGEST_LINES = 8
"""The statistics begin with this many light lines, strongest first, then as many dark ones."""
SKETCHES = {"cells": (64, 12), "profiles": (2, 48), "angles": (1, 36)}
"""How many vectors each has, and their length."""
SKETCH_WIDTH = sum(math.prod(shape) for shape in SKETCHES.values())


def split(embeddings: Array, *, sketched: bool) -> tuple[Array, dict[str, Array]]:
    """The features as [..., width], and each sketch as [..., vectors, length]."""
    if not sketched:
        return embeddings, {}
    edges = np.cumsum([-SKETCH_WIDTH, *(math.prod(shape) for shape in SKETCHES.values())])
    features, *parts = np.split(embeddings, edges[:-1], axis=-1)
    return features, {
        name: part.reshape(*part.shape[:-1], *shape)
        for (name, shape), part in zip(SKETCHES.items(), parts, strict=True)
    }
