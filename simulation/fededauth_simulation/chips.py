"""Draws chip packages for the demo. The makers and part numbers are invented."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE = 128
"""Chips are drawn this large and then reduced, which smooths their edges."""

Box = tuple[float, float, float, float]
Colour = tuple[int, ...]

_EPOXY = ((34, 34, 38), (48, 46, 44), (58, 60, 66), (40, 44, 54), (70, 68, 66), (52, 42, 38))
_CERAMIC = ((92, 72, 96), (112, 98, 84), (86, 88, 92))
_INKS = ((215, 215, 210), (185, 170, 135), (160, 165, 170), (225, 205, 150))
_BENCHES = (
    (22, 84, 48),
    (24, 52, 104),
    (190, 188, 182),
    (18, 18, 20),
    (120, 40, 34),
    (120, 96, 50),
)


@dataclass(frozen=True)
class Maker:
    name: str
    prefix: str
    logo_corners: int
    packages: tuple[str, ...]


MAKERS = (
    Maker("ALVEX", "AX", 3, ("dip", "soic", "qfp")),
    Maker("BRYNT", "BT", 4, ("qfp", "qfn", "bga")),
    Maker("CORVIQ", "CQ", 5, ("ceramic", "dip")),
    Maker("DELMIC", "DM", 6, ("soic", "qfn")),
    Maker("EVORIX", "EV", 24, ("bga", "qfp")),
    Maker("FENQA", "FQ", 8, ("dip", "soic")),
    Maker("GALTRO", "GT", 3, ("qfn", "bga", "soic")),
    Maker("HEXUMI", "HX", 6, ("qfp", "ceramic")),
    Maker("ISKORA", "IK", 4, ("dip", "qfp")),
    Maker("JUNVEL", "JV", 24, ("soic", "qfp", "qfn")),
)


@dataclass
class Chip:
    """The bare package and its marking are kept apart, so that a counterfeiter can redo one."""

    package: np.ndarray
    face: Box
    marking: np.ndarray
    ink: np.ndarray

    def picture(self) -> np.ndarray:
        picture: np.ndarray = self.package + (self.ink - self.package) * self.marking[..., None]
        return picture


def draw_chip(maker: Maker, random: np.random.Generator) -> Chip:
    kind = str(random.choice(maker.packages))
    body = _vary(_CERAMIC if kind == "ceramic" else _EPOXY, random)
    canvas = Image.new("RGB", (SIDE, SIDE), _vary(_BENCHES, random))
    pen = ImageDraw.Draw(canvas)
    two_rows = kind in ("dip", "soic", "ceramic")
    across = random.uniform(2, 8) if two_rows or kind != "qfp" else random.uniform(10, 15)
    down = random.uniform(12, 22) if two_rows else across
    face = (across, down, SIDE - across, SIDE - down)
    if kind == "bga":
        pen.rectangle((1, 1, SIDE - 2, SIDE - 2), _vary(((30, 80, 52), (60, 70, 40)), random))
    else:
        _draw_pins(pen, face, kind, two_rows, random)
    pen.rounded_rectangle(face, random.uniform(1, 6), body, _shade(body, 1.35), 2)
    if two_rows and kind != "soic":
        pen.ellipse((across - 8, SIDE / 2 - 8, across + 8, SIDE / 2 + 8), _shade(body, 0.6))
    x, y, radius = face[0] + 12, face[3] - 12, random.uniform(3, 5.5)
    pen.ellipse(
        (x - radius, y - radius, x + radius, y + radius), _shade(body, 0.65), _shade(body, 1.3)
    )
    grain = random.standard_normal((SIDE, SIDE, 1), np.float32) * random.uniform(2, 6)
    ink = np.array(_vary(_INKS, random), np.float32)
    marking = draw_marking(maker, face, random) * random.uniform(0.6, 1)
    return Chip(np.asarray(canvas, np.float32) + grain, face, marking, ink)


def draw_marking(maker: Maker, face: Box, random: np.random.Generator) -> np.ndarray:
    """Logo, name, part number and date code, as coverage from 0 to 1."""
    canvas = Image.new("L", (SIDE, SIDE))
    pen = ImageDraw.Draw(canvas)
    size = int(random.integers(13, 19))
    left, top = face[0] + random.uniform(12, 20), face[1] + random.uniform(7, 18)
    logo = (left + size / 2, top + size * 0.6, size / 2)
    pen.regular_polygon(logo, maker.logo_corners, outline=255, width=2)
    pen.text((left + size + 3, top), maker.name, 255, _font(size))
    part = f"{maker.prefix}{random.integers(10, 99999)}{random.choice(list('ABCDNPT'))}"
    date = (
        f"{random.integers(0, 27):02d}{random.integers(1, 53):02d} {random.choice(list('KLMRW'))}"
    )
    lines = [part, date + str(random.integers(10, 99)), f"e{random.integers(1, 5)}"]
    for row, line in enumerate(lines[: random.integers(2, 4)], 1):
        if (y := top + row * size * 1.25) + size < face[3] - 6:
            pen.text((left + 8 * (row == 3), y), line, 255, _font(size - (row > 1) * 2))
    return np.asarray(canvas, np.float32) / 255


def _draw_pins(
    pen: ImageDraw.ImageDraw, face: Box, kind: str, two_rows: bool, random: np.random.Generator
) -> None:
    metal = _vary(((205, 170, 80),) if kind == "ceramic" else ((185, 188, 192),), random)
    count = int(random.integers(4, 9) if two_rows else random.integers(8, 17))
    start, stop = face[0] + 9, face[2] - 9
    half_width = (stop - start) / count * 0.28
    reach = 3 if kind == "qfn" else random.uniform(8, 14)
    for middle in np.linspace(start, stop, count):
        pin = (middle - half_width, face[1] - reach, middle + half_width, face[3] + reach)
        shine = _shade(metal, random.uniform(0.8, 1.15))
        pen.rectangle(pin, shine)
        if not two_rows:
            pen.rectangle((pin[1], pin[0], pin[3], pin[2]), shine)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _vary(palette: tuple[Colour, ...], random: np.random.Generator) -> Colour:
    colour = palette[random.integers(len(palette))] * random.normal(1, 0.04, 3)
    return _shade(tuple(colour), random.uniform(0.85, 1.2))


def _shade(colour: Colour, factor: float) -> Colour:
    return tuple(min(255, int(channel * factor)) for channel in colour)
