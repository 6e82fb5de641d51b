"""From a round's spooled updates to the next global model, one tensor at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Self

import numpy as np
from safetensors import safe_open

from fededauth_coordinator import rules
from fededauth_coordinator.conduct import balance
from fededauth_coordinator.config import RoundSettings
from fededauth_coordinator.round import Contribution
from fededauth_models.deltas import decode_tensor, is_statistic
from fededauth_protocol.tensors import Array, Tensors, pack, unpack

_OPEN_FILES = 8
_VELOCITY = "velocity/"


def weight(contribution: Contribution, cap: int) -> float:
    """Under FedAvg: as many images as its tag covers, up to `cap`, times their balance."""
    return min(sum(contribution.tag.class_counts), cap) * balance(contribution.tag)


def aggregate(
    contributions: Sequence[Contribution], names: Sequence[str], rule: RoundSettings, cap: int
) -> Tensors:
    """Under FedAvg, BatchNorm's statistics take the median, which one site cannot steer."""
    if len(contributions) < rule.smallest_cohort:
        raise ValueError(f"{rule.rule} needs {rule.smallest_cohort} updates")

    # A few stay open. Of many, each is opened when needed, since all that is read stays mapped.
    opened = lru_cache(_OPEN_FILES)(partial(safe_open, framework="numpy"))

    def each(name: str, among: Sequence[Contribution] = contributions) -> Iterator[Array]:
        for contribution in among:
            yield decode_tensor(name, opened(contribution.file).get_tensor)

    def stack(name: str) -> Array:
        return np.stack(list(each(name)))

    match rule.rule:
        case "fedavg":
            weights = [weight(one, cap) for one in contributions]
            return {
                name: rules.median(stack(name))
                if is_statistic(name)
                else rules.weighted_mean(each(name), weights)
                for name in names
            }
        case "trimmed-mean":
            return {name: rules.trimmed_mean(stack(name), rule.tolerate) for name in names}
        case "median":
            return {name: rules.median(stack(name)) for name in names}
        case "krum":
            chosen = contributions[rules.krum(map(stack, names), rule.tolerate)]
            return {name: tensor for name in names for tensor in each(name, [chosen])}


@dataclass(frozen=True)
class GlobalModel:
    """The trained weights at full precision, and the server's momentum."""

    weights: Tensors
    velocity: Tensors

    def step(self, delta: Tensors, momentum: float) -> Self:
        """v = momentum v + delta, w = w + v.

        BatchNorm's statistics get no momentum: it would carry a variance below zero.
        """
        velocity = {
            name: delta[name] + np.float32(momentum) * self.velocity.get(name, np.float32(0))
            for name in self.weights
            if not is_statistic(name)
        }
        weights = {
            name: tensor + velocity.get(name, delta[name]) for name, tensor in self.weights.items()
        }
        return type(self)(weights, velocity)

    def to_bytes(self) -> bytes:
        return pack(self.weights | {_VELOCITY + name: v for name, v in self.velocity.items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        tensors = unpack(data)
        weights = {name: t for name, t in tensors.items() if not name.startswith(_VELOCITY)}
        velocity = {n: tensors[_VELOCITY + n] for n in weights if _VELOCITY + n in tensors}
        return cls(weights, velocity)
