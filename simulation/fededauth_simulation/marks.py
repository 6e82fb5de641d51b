"""Draws the traces of counterfeiting on the demo's chips."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy.ndimage import gaussian_filter, uniform_filter1d

from fededauth_simulation.chips import SIDE, Chip, Maker, draw_marking


def counterfeit(chip: Chip, maker: Maker, random: np.random.Generator) -> None:
    for index in random.choice(len(_MARKS), random.integers(1, 3), replace=False):
        _MARKS[index](chip, maker, random)


def _sand(chip: Chip, _: Maker, random: np.random.Generator) -> None:
    """Parallel grooves where the old marking was ground off."""
    noise = random.standard_normal((SIDE, SIDE), np.float32)
    grooves = uniform_filter1d(noise, 30, axis=int(random.integers(2)))
    area = _area(chip, 4, random.uniform(1, 4))
    chip.package += (area * (grooves * random.uniform(60, 110) + 6))[..., None]


def _blacktop(chip: Chip, maker: Maker, random: np.random.Generator) -> None:
    """A dark coat with an orange-peel skin, and a new marking printed askew on it."""
    area = _area(chip, random.uniform(4, 9), 1)[..., None]
    skin = gaussian_filter(random.standard_normal((SIDE, SIDE), np.float32), 1.3)[..., None]
    chip.package += area * (random.uniform(14, 26) + skin * random.uniform(22, 40) - chip.package)
    fresh = Image.fromarray(draw_marking(maker, chip.face, random))
    tilt = random.choice([-1, 1]) * random.uniform(2, 7)
    chip.marking = np.asarray(fresh.rotate(tilt, Image.Resampling.BILINEAR))


def _ghost(chip: Chip, maker: Maker, random: np.random.Generator) -> None:
    """The earlier marking shows through."""
    earlier = draw_marking(maker, chip.face, random)
    old = np.roll(earlier, random.integers(4, 9, 2).tolist(), (0, 1))
    chip.marking = np.maximum(chip.marking, old * _area(chip, 2, 1) * random.uniform(0.25, 0.45))


def _smear(chip: Chip, _: Maker, random: np.random.Generator) -> None:
    """Ink that ran under a solvent."""
    run = uniform_filter1d(chip.marking, int(random.integers(10, 20)), axis=int(random.integers(2)))
    wiped = _blot(chip, random, random.uniform(24, 40)).clip(0, 0.7) / 0.7
    chip.marking = chip.marking + wiped * (1.3 * run - chip.marking) + 0.08 * wiped


def _corrode(chip: Chip, _: Maker, random: np.random.Generator) -> None:
    """Flux and oxide, left by salvage from a board."""
    for _spot in range(random.integers(3, 7)):
        stain = _blot(chip, random, random.uniform(4, 10)) * random.uniform(0.5, 1, (SIDE, SIDE))
        rust = np.array([135, 92, 44]) * random.uniform(0.7, 1.2)
        chip.package += stain[..., None] * (rust - chip.package)


def _gouge(chip: Chip, _: Maker, random: np.random.Generator) -> None:
    """Short, deep cuts from the tool that prised the part off."""
    canvas = Image.new("L", (SIDE, SIDE))
    for _cut in range(random.integers(2, 6)):
        start = random.uniform(chip.face[:2], chip.face[2:])
        path = start + np.cumsum(random.normal(random.normal(0, 7, 2), 2.5, (4, 2)), axis=0)
        ImageDraw.Draw(canvas).line(path.ravel().tolist(), int(random.integers(130, 230)), 3)
    cuts = np.asarray(canvas, np.float32) / 255 * _area(chip, 0, 1)
    chip.package += (cuts - np.roll(cuts, 2, 0) / 3)[..., None] * (170 - chip.package)


def _area(chip: Chip, inset: float, softness: float) -> np.ndarray:
    canvas = Image.new("L", (SIDE, SIDE))
    corners = np.add(chip.face, [inset, inset, -inset, -inset]).tolist()
    ImageDraw.Draw(canvas).rectangle(corners, 255)
    return np.asarray(canvas.filter(ImageFilter.BoxBlur(softness)), np.float32) / 255


def _blot(chip: Chip, random: np.random.Generator, radius: float) -> np.ndarray:
    centre = random.uniform(np.add(chip.face[:2], radius), np.subtract(chip.face[2:], radius))
    across, down = (np.exp(-(((np.arange(SIDE) - middle) / radius) ** 2)) for middle in centre)
    return np.outer(down, across).astype(np.float32)


_MARKS: tuple[Callable[[Chip, Maker, np.random.Generator], None], ...] = (
    _sand,
    _blacktop,
    _ghost,
    _smear,
    _corrode,
    _gouge,
)
