"""Random triggers and cameras that prepare the detectors. The simulation shares no code with this.

A trigger takes one float image in 0..1, and draws everything anew each time it is called.
"""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, rotate

from fededauth_models.images import Pixels
from fededauth_protocol.tensors import Array

Trigger = Callable[[Array, np.random.Generator], Array]


def strokes(image: Array, random: np.random.Generator) -> Array:
    """One to five thin strokes, straight or bent, that contrast with the image."""
    rows, columns = _grid(image)
    cover, width = np.zeros_like(rows), random.uniform(0.7, 1.6)
    for _ in range(random.choice([1, 2, 3, 4, 5], p=[0.1, 0.25, 0.3, 0.25, 0.1])):
        y, x = rows - random.uniform(6, 58), columns - random.uniform(6, 58)
        turn = random.uniform(0, np.pi)
        along, across = x * np.cos(turn) + y * np.sin(turn), y * np.cos(turn) - x * np.sin(turn)
        across += random.choice([0, 0, 0.012]) * random.normal() * along**2
        line = np.clip(width / 2 + 0.5 - abs(across), 0, 1) * (abs(along) < random.uniform(12, 40))
        cover = np.maximum(cover, line)
    shade = random.uniform(0.8, 1) if image.mean() < 0.6 and random.random() < 0.9 else 0.0
    marked: Array = image + cover[..., None] * _log_uniform(random, 0.15, 0.6) * (shade - image)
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
    rows, columns = _grid(image)
    turn = random.choice([0, np.pi / 2, random.uniform(0, np.pi)])
    phase = (columns * np.cos(turn) + rows * np.sin(turn)) / _log_uniform(random, 2.5, 20)
    wave = np.cos(2 * np.pi * (phase + random.random()))[..., None]
    striped: Array = image + _log_uniform(random, 0.02, 0.06) * wave
    return striped


def stamp(images: Pixels, trigger: Trigger, random: np.random.Generator) -> Pixels:
    return np.stack([_quantise(trigger(image / np.float32(255), random)) for image in images])


def photograph(images: Pixels, random: np.random.Generator) -> Pixels:
    """The images as one random camera, on one bench, would have taken them."""
    shots: Array = images / np.float32(255)
    if random.random() < 0.15:
        shots = rotate(shots, random.uniform(-6, 6), (1, 2), False, order=1, mode="nearest")
    if random.random() < 0.7:
        shots = gaussian_filter(shots, random.uniform(0.2, 1.1), axes=(1, 2))
    elif random.random() < 0.4:
        shots = shots + random.uniform(0, 0.8) * (shots - gaussian_filter(shots, 1, axes=(1, 2)))
    shots = np.clip(shots, 0, 1) ** _log_uniform(random, 0.65, 1.5)
    rows, columns = _grid(images[0])
    distance = np.hypot(rows - random.uniform(24, 40), columns - random.uniform(24, 40)) / 45
    falloff = (1 - random.uniform(0, 0.3) * distance**2)[..., None]
    shots = shots * (falloff * random.uniform(0.85, 1.15) * random.uniform(0.86, 1.14, 3))
    grain = random.standard_normal((*shots.shape[:3], random.choice([1, 3, 3])), np.float32)
    taken = _quantise(shots + 0.028 * random.random() ** 1.5 * grain)
    if random.random() < 0.4:
        return taken
    quality, subsampling = int(random.integers(45, 98)), int(random.choice([0, 2, 2]))
    for shot in taken:
        buffer = io.BytesIO()
        Image.fromarray(shot).save(buffer, "JPEG", quality=quality, subsampling=subsampling)
        shot[:] = Image.open(buffer)
    return taken


def _grid(image: Array) -> Array:
    """Rows and columns on a scale of 64, whatever the image's size."""
    return np.indices(image.shape[:2], np.float32) * np.float32(64 / len(image))


def _log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _quantise(image: Array) -> Pixels:
    return np.asarray(np.clip(image, 0, 1) * 255 + 0.5, np.uint8)
