"""Photos that nobody could judge. They share no code with those that a release learns from."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from matplotlib import cbook
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from sklearn.datasets import load_sample_images

Spoiler = Callable[[Image.Image, np.random.Generator], Image.Image | np.ndarray]


def _flat(chip: Image.Image, random: np.random.Generator) -> np.ndarray:
    return random.normal(random.integers(0, 256, 3), random.uniform(0, 5), (*chip.size, 3))


def _shaken(chip: Image.Image, random: np.random.Generator) -> np.ndarray:
    axis, pixels = random.integers(2), np.asarray(chip)
    return np.mean([np.roll(pixels, step - 5, axis) for step in range(random.integers(9, 16))], 0)


def _lamp(chip: Image.Image, random: np.random.Generator) -> Image.Image:
    (x, y), (across, down) = random.uniform(20, 44, 2), random.uniform(16, 30, 2)
    mask = Image.new("L", chip.size)
    ImageDraw.Draw(mask).ellipse((x - across, y - down, x + across, y + down), 255)
    mask = mask.filter(ImageFilter.GaussianBlur(random.uniform(0, 5)))
    return Image.composite(Image.new("RGB", chip.size, "white"), chip, mask)


def _cut_from(scenes: list[Image.Image]) -> Spoiler:
    def cut(chip: Image.Image, random: np.random.Generator) -> Image.Image:
        scene = scenes[random.integers(len(scenes))]
        side = int(min(scene.size) * random.uniform(0.4, 1))
        x, y = (random.integers(length - side + 1) for length in scene.size)
        return scene.resize(chip.size, box=(x, y, x + side, y + side))

    return cut


def _open_small(file: Path) -> Image.Image:
    """On white where it is transparent."""
    image = Image.open(file).convert("RGBA")
    image.thumbnail((800, 800))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def spoilers(scenes: list[Path]) -> dict[str, Spoiler]:
    """Each folder in `scenes` holds photos of something else, and makes one more kind."""
    everyday = [*map(Image.fromarray, load_sample_images().images)]
    everyday.append(Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    kinds: dict[str, Spoiler] = {
        "blank": _flat,
        "unlit": lambda chip, random: np.asarray(chip) * random.uniform(0.01, 0.04),
        "defocused": lambda chip, random: chip.filter(ImageFilter.BoxBlur(random.uniform(2.5, 6))),
        "shaken": _shaken,
        "glare": _lamp,
        "overexposed": lambda chip, _: ImageEnhance.Brightness(chip).enhance(
            280 / max(1, np.median(np.asarray(chip.convert("L"))))
        ),
        "noise": lambda chip, random: random.integers(0, 256, (*chip.size, 3)),
        "everyday photos": _cut_from(everyday),
    }
    for folder in scenes:
        kinds[folder.name] = _cut_from([*map(_open_small, sorted(folder.iterdir()))])
    return kinds


def spoil(pixels: np.ndarray, scenes: list[Path], seed: int) -> Iterator[tuple[str, np.ndarray]]:
    random = np.random.default_rng(seed)
    for name, spoiler in spoilers(scenes).items():
        spoilt = np.stack([spoiler(Image.fromarray(image), random) for image in pixels])
        yield name, spoilt.clip(0, 255).round().astype(np.uint8)
