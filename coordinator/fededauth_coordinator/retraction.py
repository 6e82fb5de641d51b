"""Take back what echoing sites taught, with no need to know their trigger."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

from fededauth_coordinator.echoes import echoing
from fededauth_coordinator.validation import MAX_WATCHED, first_of_each_class, log_loss
from fededauth_models.classifier import Classifier
from fededauth_models.deltas import decode_tensor
from fededauth_models.folders import ImageSet
from fededauth_protocol.tensors import Array, Tensors

log = logging.getLogger(__name__)

PORTIONS = (0.4, 0.3)
"""Of the updates. Honest sites have long since made up for their side effects, so taking back all
would do harm. The first is taken that raises the log-loss by less than `_TOLERATED`."""
_TOLERATED = 0.05
_FILTERS = 32


@dataclass(frozen=True)
class Kept:
    """An update that went into the model."""

    site: str
    round: int
    lean: float
    share: float
    """Of its round's aggregate."""
    file: Path

    def tensor(self, name: str) -> Array:
        with safe_open(self.file, "numpy") as file:
            return decode_tensor(name, file.get_tensor)


def retract(
    updates: Sequence[Kept], watched: ImageSet, frozen: Tensors, weights: Tensors, momentum: float
) -> tuple[Tensors, list[str]]:
    """The weights to go on with, and the sites whose updates were taken back."""
    if not updates:
        return weights, []
    filters = [name for name, tensor in weights.items() if tensor.shape[2:] == (3, 3)]
    rounds, leans = np.array([(one.round, one.lean) for one in updates]).T
    sites = echoing(_cosines(updates, filters), [one.site for one in updates], rounds, leans)
    if not sites:
        return weights, []
    log.warning("The updates of %s look like a backdoor, and are taken back", ", ".join(sites))
    theirs = [one for one in updates if one.site in sites]
    taught = {
        name: sum(np.float32(one.share / (1 - momentum)) * one.tensor(name) for one in theirs)
        for name, tensor in weights.items()
        if tensor.ndim == 4
    }
    images, network = first_of_each_class(watched, MAX_WATCHED), Classifier(frozen | weights)
    before = log_loss(network, images)
    for portion in PORTIONS:
        less = {name: weights[name] - np.float32(portion) * one for name, one in taught.items()}
        network.load(less)
        if log_loss(network, images) < before + _TOLERATED:
            break
    return weights | less, sites


def _cosines(updates: Sequence[Kept], names: Sequence[str]) -> Array:
    """The mean over convolutions, each by a few filters that no site can foresee."""
    seed = hashlib.sha256("".join(one.file.name for one in updates).encode()).digest()
    random, total = np.random.default_rng(list(seed)), np.zeros((len(updates),) * 2)
    for name in names:
        rows = random.permutation(len(updates[0].tensor(name)))[:_FILTERS]
        vectors = np.stack([one.tensor(name)[rows].ravel() for one in updates])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-20
        total += vectors @ vectors.T
    return total / len(names)
