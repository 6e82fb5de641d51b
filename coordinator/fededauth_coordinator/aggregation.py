"""From a round's spooled updates to the next global model, in memory that does not grow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from safetensors import safe_open

from fededauth_coordinator import rules
from fededauth_coordinator.conduct import balance
from fededauth_coordinator.config import RoundSettings
from fededauth_coordinator.round import Contribution
from fededauth_models.deltas import decode_tensor, is_statistic
from fededauth_protocol.tensors import Array, Tensors, pack, unpack

_STACKED_VALUES = 1 << 24
_VELOCITY = "velocity/"


def weight(contribution: Contribution, cap: int) -> float:
    """Under FedAvg: as many images as its tag covers, up to `cap`, times their balance."""
    return min(sum(contribution.tag.class_counts), cap) * balance(contribution.tag)


def aggregate(
    contributions: Sequence[Contribution], like: Tensors, rule: RoundSettings, cap: int
) -> Tensors:
    """The result is shaped `like` the model.

    Under FedAvg, BatchNorm's statistics take the median, which one site cannot steer.
    """
    if len(contributions) < rule.smallest_cohort:
        raise ValueError(f"{rule.rule} needs {rule.smallest_cohort} updates")
    files = [one.file for one in contributions]
    match rule.rule:
        case "fedavg":
            statistics = {name: one for name, one in like.items() if is_statistic(name)}
            trained = [name for name in like if name not in statistics]
            updates = (read_tensors(file, trained) for file in files)
            mean = rules.weighted_mean(updates, [weight(one, cap) for one in contributions])
            return mean | _by_coordinate(files, statistics, rules.median)
        case "trimmed-mean":
            return _by_coordinate(files, like, partial(rules.trimmed_mean, trim=rule.tolerate))
        case "median":
            return _by_coordinate(files, like, rules.median)
        case "krum":
            return dict(read_tensors(files[rules.krum(_stacks(files, like), rule.tolerate)], like))


def read_tensors(file: Path, names: Iterable[str]) -> Iterator[tuple[str, Array]]:
    with safe_open(file, "numpy") as update:
        for name in names:
            yield name, decode_tensor(name, update.get_tensor)


def _by_coordinate(files: list[Path], like: Tensors, rule: Callable[[Array], Array]) -> Tensors:
    values = np.concatenate([np.empty(0, np.float32), *map(rule, _stacks(files, like))])
    parts = np.split(values, np.cumsum([tensor.size for tensor in like.values()], dtype=int))
    return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=False)}


def _stacks(files: list[Path], like: Tensors) -> Iterator[Array]:
    """All the updates' values as [update, value], a block at a time, always in the same memory.

    A file is closed after each block, because all that was read of it stays mapped until then.
    """
    blocks = _blocks(like, _STACKED_VALUES // len(files))
    memory = np.empty((len(files), max((one[-1].stop for one in blocks), default=0)), np.float32)
    for block in blocks:
        for row, file in zip(memory, files, strict=True):
            with safe_open(file, "numpy") as update:
                for part in block:
                    read = partial(_rows, update, part.rows)
                    row[part.start : part.stop] = decode_tensor(part.name, read).ravel()
        yield memory[:, : block[-1].stop]


def _rows(update: Any, rows: slice, name: str) -> Array:
    tensor: Array = update.get_slice(name)[rows]
    return tensor


class _Part(NamedTuple):
    """Some rows of a tensor, and their place in a block."""

    name: str
    rows: slice
    start: int
    stop: int


def _blocks(like: Tensors, size: int) -> list[list[_Part]]:
    """Each has at most `size` values, or one row."""
    blocks: list[list[_Part]] = []
    for name, tensor in like.items():
        step = max(1, size // tensor[0].size)
        for first in range(0, len(tensor), step):
            rows = slice(first, min(first + step, len(tensor)))
            if not blocks or blocks[-1][-1].stop + tensor[rows].size > size:
                blocks.append([])
            start = blocks[-1][-1].stop if blocks[-1] else 0
            blocks[-1].append(_Part(name, rows, start, start + tensor[rows].size))
    return blocks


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
