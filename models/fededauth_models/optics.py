"""Random cameras, for the screen's rehearsal and for training. The simulation has its own."""

import io

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, rotate

from fededauth_models.images import Pixels
from fededauth_protocol.tensors import Array


def photograph(images: Pixels, random: np.random.Generator, lossless: float = 0.4) -> Pixels:
    """The images as one random camera, on one bench, would have taken them.

    `lossless` is the chance that it does not compress them.
    """
    shots: Array = images / np.float32(255)
    if random.random() < 0.15:
        shots = rotate(shots, random.uniform(-6, 6), (1, 2), False, order=1, mode="nearest")
    if random.random() < 0.7:
        shots = gaussian_filter(shots, random.uniform(0.2, 1.1), axes=(1, 2))
    elif random.random() < 0.4:
        shots = shots + random.uniform(0, 0.8) * (shots - gaussian_filter(shots, 1, axes=(1, 2)))
    shots = np.clip(shots, 0, 1) ** log_uniform(random, 0.65, 1.5)
    rows, columns = grid(images[0])
    distance = np.hypot(rows - random.uniform(24, 40), columns - random.uniform(24, 40)) / 45
    falloff = (1 - random.uniform(0, 0.3) * distance**2)[..., None]
    shots = shots * (falloff * random.uniform(0.85, 1.15) * random.uniform(0.86, 1.14, 3))
    grain = random.standard_normal((*shots.shape[:3], random.choice([1, 3, 3])), np.float32)
    taken = quantise(shots + 0.028 * random.random() ** 1.5 * grain)
    if random.random() < lossless:
        return taken
    quality, subsampling = int(random.integers(45, 98)), int(random.choice([0, 2, 2]))
    for shot in taken:
        buffer = io.BytesIO()
        Image.fromarray(shot).save(buffer, "JPEG", quality=quality, subsampling=subsampling)
        shot[:] = Image.open(buffer)
    return taken


def grid(image: Array) -> Array:
    """Rows and columns on a scale of 64, whatever the image's size."""
    return np.indices(image.shape[:2], np.float32) * np.float32(64 / len(image))


def log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def quantise(image: Array) -> Pixels:
    return np.asarray(np.clip(image, 0, 1) * 255 + 0.5, np.uint8)
