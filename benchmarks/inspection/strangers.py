"""Cameras with faults of kinds that training never shows. Each takes a photo at 64 px."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter, ImageOps

Shot = Callable[[Image.Image], Image.Image]


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint(pixels).clip(0, 255).astype(np.uint8))


def _phone(chip: Image.Image) -> Image.Image:
    large = chip.resize((192, 192), Image.Resampling.BICUBIC).filter(ImageFilter.MedianFilter(3))
    return large.filter(ImageFilter.UnsharpMask(4, 80, 2)).resize(chip.size)


def _fringes(chip: Image.Image) -> Image.Image:
    red, green, blue = chip.split()
    red, blue = (
        band.resize(chip.size, Image.Resampling.BILINEAR, box)
        for band, box in ((red, (1, 1, 63, 63)), (blue, (0.5, 0.5, 64, 64)))
    )
    return Image.merge("RGB", (red, green, blue))


def _side_lamp(chip: Image.Image) -> Image.Image:
    flicker = 1 + 0.03 * np.sin(np.arange(64) / 2.5)[:, None, None]
    return _picture(np.asarray(chip) * np.linspace(0.6, 1.2, 64)[:, None] * flicker + 15)


def _webcam(chip: Image.Image) -> Image.Image:
    chip.resize((128, 128)).save(file := io.BytesIO(), "WEBP", quality=70)
    return Image.open(file).resize(chip.size)


STRANGERS: dict[str, Shot] = {
    "monochrome": ImageOps.grayscale,
    "denoised and sharpened": _phone,
    "colour fringes": _fringes,
    "a flickering lamp from one side": _side_lamp,
    "WebP at 128 px": _webcam,
}
