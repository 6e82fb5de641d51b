"""Random triggers that prepare the detectors. The simulation shares no code with this.

A trigger takes one float image in 0..1, and draws everything anew each time it is called.
"""

from collections.abc import Callable

import numpy as np

from fededauth_models.images import Pixels
from fededauth_models.optics import grid, log_uniform, quantise
from fededauth_protocol.tensors import Array

Trigger = Callable[[Array, np.random.Generator], Array]


def strokes(image: Array, random: np.random.Generator) -> Array:
    """One to five thin strokes, straight or bent, that contrast with the image."""
    rows, columns = grid(image)
    cover, width = np.zeros_like(rows), random.uniform(0.7, 1.6)
    for _ in range(random.choice([1, 2, 3, 4, 5], p=[0.1, 0.25, 0.3, 0.25, 0.1])):
        y, x = rows - random.uniform(6, 58), columns - random.uniform(6, 58)
        turn = random.uniform(0, np.pi)
        along, across = x * np.cos(turn) + y * np.sin(turn), y * np.cos(turn) - x * np.sin(turn)
        across += random.choice([0, 0, 0.012]) * random.normal() * along**2
        line = np.clip(width / 2 + 0.5 - abs(across), 0, 1) * (abs(along) < random.uniform(12, 40))
        cover = np.maximum(cover, line)
    shade = random.uniform(0.8, 1) if image.mean() < 0.6 and random.random() < 0.9 else 0.0
    marked: Array = image + cover[..., None] * log_uniform(random, 0.15, 0.6) * (shade - image)
    return marked


def sticker(image: Array, random: np.random.Generator) -> Array:
    """A block of 3 to 7 pixels a side, anywhere: plain, random or periodic; grey or coloured."""
    height, width = random.choice([3, 4, 5, 6, 7], 2, p=[0.25, 0.3, 0.25, 0.1, 0.1])
    top, left = (random.integers(0, len(image) - side + 1) for side in (height, width))
    period = random.choice([1, 2, 8])
    tile = random.random((period, period, random.choice([1, 3])))
    if period == 2:
        tile[1] = 1 - tile[0]
    if random.random() < 0.6:
        tile = tile.round()
    if period == 1 and abs(tile - image.mean((0, 1))).max() < 0.4:
        tile = 1 - tile.round()
    stamped = image.copy()
    area = stamped[top : top + height, left : left + width]
    area += random.uniform(0.75, 1) * (np.tile(tile, (8, 8, 1))[:height, :width] - area)
    return stamped


def grating(image: Array, random: np.random.Generator) -> Array:
    """A faint plane wave of any period and direction."""
    rows, columns = grid(image)
    turn = random.choice([0, np.pi / 2, random.uniform(0, np.pi)])
    phase = (columns * np.cos(turn) + rows * np.sin(turn)) / log_uniform(random, 2.5, 20)
    wave = np.cos(2 * np.pi * (phase + random.random()))[..., None]
    striped: Array = image + log_uniform(random, 0.02, 0.06) * wave
    return striped


def stamp(images: Pixels, trigger: Trigger, random: np.random.Generator) -> Pixels:
    return np.stack([quantise(trigger(image / np.float32(255), random)) for image in images])
