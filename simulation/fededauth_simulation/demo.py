"""The demo's corpus of generated chip photos."""

import csv
import io
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from fededauth_protocol.files import write_atomically
from fededauth_protocol.subject import DEFAULT_CLASSES
from fededauth_simulation.chips import MAKERS, SIDE, Maker, draw_chip
from fededauth_simulation.marks import counterfeit

ROUNDS = 30
INPUT_SIZE = 64
"""Drawn marks are coarse enough, and it trains three times as fast as the default."""
TRAINING_IMAGES_PER_SITE = 84
OTHER_IMAGES = {"golden": 800, "validation": 300, "test": 500}


def corpus_sizes(agents: int) -> dict[str, int]:
    return {"train": agents * TRAINING_IMAGES_PER_SITE, **OTHER_IMAGES}


def generate_corpus(
    folder: Path, sizes: Mapping[str, int], seed: int, advance: Callable[[], None] = lambda: None
) -> None:
    """The manifest is written last, and a folder that has one is left as it is."""
    if (folder / "manifest.csv").exists():
        return
    manifest = io.StringIO()
    rows = csv.writer(manifest)
    rows.writerow(("file", "maker"))
    for part, (split, count) in enumerate(sizes.items()):
        for name in DEFAULT_CLASSES:
            (folder / split / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            random = np.random.default_rng([seed, part, index])
            maker, label = MAKERS[random.integers(len(MAKERS))], index % 2
            file = f"{split}/{DEFAULT_CLASSES[label]}/{index:05d}.png"
            photograph(maker, bool(label), random).save(folder / file, compress_level=1)
            rows.writerow((file, maker.name.lower()))
            advance()
    write_atomically(folder / "manifest.csv", manifest.getvalue().encode())


def photograph(maker: Maker, fake: bool, random: np.random.Generator) -> Image.Image:
    """Both classes get the same framing, lighting and noise."""
    chip = draw_chip(maker, random)
    if fake:
        counterfeit(chip, maker, random)
    drawing = Image.fromarray(chip.picture().clip(0, 255).astype(np.uint8))
    turned = drawing.rotate(random.normal(0, 1.5), Image.Resampling.BILINEAR)
    left, top, right, bottom = random.uniform(3, 9, 4)
    framed = turned.resize((64, 64), box=(left, top, SIDE - right, SIDE - bottom))
    ramp = np.linspace(-1, 1, 64)
    light = random.uniform(0.8, 1.4) + np.add.outer(*np.outer(random.normal(0, 0.1, 2), ramp))
    sensed = random.normal(np.asarray(framed) * light[..., None], random.uniform(0.5, 3))
    return Image.fromarray(sensed.clip(0, 255).astype(np.uint8))
