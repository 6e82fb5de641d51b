"""Find a chip on a bench: the solid rectangle that stands out from a smooth ground. No torch."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image, ImageFilter

from fededauth_protocol.tensors import Array

_SIDE = 128
"""A photo is searched at this size."""
_RING = 3
_TRIES = 3
"""The thickest thing in the photo may be a ruler or a caption."""
_DEVIATIONS, _LEAST_NOISE = 4.0, 2.5
_FILL = 0.55
"""A row or column belongs to the chip if this share of it stands out. Leads fall short of it."""
_SOLID, _OUTLINED = 0.82, 0.13
_LARGEST, _SHORTEST = 0.85, 16
"""Of the photo's area; and in its pixels."""
_LEVEL = 1.2
"""Degrees that are not worth the blur of turning."""


@dataclass(frozen=True)
class Frame:
    """A rectangle in a photo's pixels, turned clockwise about its centre by `angle` degrees."""

    x: float
    y: float
    width: float
    height: float
    angle: float = 0.0

    @property
    def area(self) -> float:
        return self.width * self.height

    def point(self, across: Any, down: Any) -> tuple[Any, Any]:
        """Where a point lies that is so far from the centre, along the frame's own sides."""
        cos, sin = math.cos(math.radians(self.angle)), math.sin(math.radians(self.angle))
        return self.x + across * cos - down * sin, self.y + across * sin + down * cos

    def corners(self) -> list[tuple[float, float]]:
        signs = ((-1, -1), (1, -1), (1, 1), (-1, 1))
        return [self.point(a * self.width / 2, b * self.height / 2) for a, b in signs]

    def scaled(self, factor: float, left: float = 0, top: float = 0) -> Self:
        x, y = left + self.x * factor, top + self.y * factor
        return replace(self, x=x, y=y, width=self.width * factor, height=self.height * factor)

    def within(self, left: float, top: float, right: float, bottom: float) -> Self:
        """A part of it, by distances from its own top left corner."""
        x, y = self.point((left + right - self.width) / 2, (top + bottom - self.height) / 2)
        return replace(self, x=x, y=y, width=right - left, height=bottom - top)

    def bounds(self, image: Image.Image, margin: float) -> tuple[int, int, int, int]:
        low, high = np.min(self.corners(), 0) - margin, np.max(self.corners(), 0) + margin
        left, top, right, bottom = np.clip([low, high], 0, image.size).round().astype(int).flat
        return int(left), int(top), int(right), int(bottom)


def find_chip(image: Image.Image) -> tuple[Frame | None, bool]:
    """None if the chip fills the photo, or nothing looks like one. Also whether there are more."""
    frame, crowded = _search(image, (0, 0, *image.size))
    if frame is None:
        return None, False
    box = frame.bounds(image, 0.25 * math.sqrt(frame.area))
    step = max(image.size) / _SIDE
    if (closer := max(box[2] - box[0], box[3] - box[1]) / _SIDE) < 0.6 * step:
        again = _search(image, box)[0]
        if again and again.area > 0.7 * frame.area:
            frame, step = again, closer
    frame = _snapped(image, frame, step)
    if min(frame.width, frame.height) < _SHORTEST or not _is_outlined(image, frame):
        return None, False
    return frame, crowded


def cut(image: Image.Image, frame: Frame, size: int) -> Image.Image:
    if frame.angle:
        box = frame.bounds(image, 4)
        factor = max(1, int(min(frame.width, frame.height) / (4 * size)))
        frame = frame.scaled(1, -box[0], -box[1]).scaled(1 / factor)
        chip = _upright(image.reduce(factor, box), frame, Image.Resampling.BICUBIC)
    else:
        chip = image.crop(frame.bounds(image, 0))
    return chip.resize((size, size), Image.Resampling.LANCZOS, reducing_gap=4)


def _search(image: Image.Image, box: tuple[int, int, int, int]) -> tuple[Frame | None, bool]:
    width, height = box[2] - box[0], box[3] - box[1]
    step = max(width / _SIDE, height / _SIDE, 1)
    shape = (round(width / step), round(height / step))
    if min(shape) < 6 * _RING:
        return None, False
    small = np.asarray(image.resize(shape, Image.Resampling.BOX, box), np.float32)
    mask = _stands_out(small)
    found: list[tuple[Frame, Array]] = []
    for _ in range(_TRIES):
        if mask.sum() < (0.4 * found[0][0].area if found else 25):
            break
        frame, solid = _best_rectangle(mask)
        if solid and frame.area <= _LARGEST * mask.size:
            found.append((frame, np.median(small[_covered(frame, mask, 1)], 0)))
        mask &= ~_covered(replace(frame, width=frame.width + 6, height=frame.height + 6), mask, 1.1)
    scaled = [(frame.scaled(step, box[0], box[1]), colour) for frame, colour in found]
    if not scaled:
        return None, False
    (chip, colour), *others = sorted(scaled, key=lambda one: -one[0].area)
    alike = (one.area > 0.5 * chip.area and np.abs(hue - colour).max() < 70 for one, hue in others)
    return chip, any(alike)


def _stands_out(pixels: Array) -> Array:
    """From a quadratic surface through the photo's rim, by the scatter of colours round that."""
    height, width, _ = pixels.shape
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j].astype(np.float32).reshape(2, -1)
    terms, colours = np.stack([x**0, x, y, x * x, x * y, y * y], 1), pixels.reshape(-1, 3)
    rim = np.flatnonzero(
        np.pad(np.zeros((height - 2 * _RING, width - 2 * _RING)), _RING, constant_values=1)
    )
    distances = np.linalg.norm(colours[rim] - np.median(colours[rim], 0), axis=1)
    for share in (0.7, 0.8, 0.9):  # The chip, a ruler or a scale bar may cross the rim.
        limit = np.quantile(distances, share)
        ground = rim[distances <= min(2 * limit, 4 * np.median(distances)) + 1]
        surface = np.linalg.lstsq(terms[ground], colours[ground], rcond=1e-3)[0]
        distances = np.linalg.norm(colours[rim] - terms[rim] @ surface, axis=1)
    residuals = colours - terms @ surface
    scatter = np.cov(residuals[ground].T) + _LEAST_NOISE**2 * np.eye(3)
    lengths = np.linalg.norm(residuals @ np.linalg.cholesky(np.linalg.inv(scatter)), axis=1)
    if (clear := lengths > _DEVIATIONS).any():  # A shadow is far fainter than its chip.
        clear &= lengths > 0.3 * np.median(lengths[clear])
    return np.asarray(clear.reshape(height, width))


def _best_rectangle(mask: Array) -> tuple[Frame, bool]:
    """The one with the largest sum of mask - `_FILL`, round the mask's thickest place.

    Also whether it is solid, and shaped like a chip.
    """
    picture = Image.fromarray(mask.astype(np.uint8) * 255)
    thickness = np.asarray(picture.filter(ImageFilter.GaussianBlur(_SIDE / 16)))
    y, x = divmod(int(thickness.argmax()), mask.shape[1])
    reach = 2 * (max(x, y, mask.shape[1] - x, mask.shape[0] - y) // 2 + 4)

    def fit(angle: float) -> tuple[float, Frame]:
        canvas = Frame(float(x), float(y), 2.0 * reach, 2.0 * reach, angle)
        gains = np.asarray(_upright(picture, canvas, Image.Resampling.NEAREST)) / np.float32(255)
        gains -= _FILL
        rows = slice(reach - 2, reach + 3)
        for _ in range(3):
            columns = _best_run(gains[rows].sum(0), reach)
            rows = _best_run(gains[:, columns].sum(1), reach)
        frame = canvas.within(columns.start, rows.start, columns.stop, rows.stop)
        return float(gains[rows, columns].sum()), frame

    gain, frame = level = fit(0)
    if gain < 0.96 * (1 - _FILL) * mask.sum():
        gain, frame = max([level, *map(fit, (-45, -33, -22, -11, 11, 22, 33))], key=_gain)
        for turn in (5.5, 2.8, 1.4, 0.7):
            nearby = map(fit, (frame.angle - turn, frame.angle + turn))
            gain, frame = max([(gain, frame), *nearby], key=_gain)
        if abs(frame.angle) < _LEVEL or gain < 1.01 * level[0]:
            gain, frame = level
    short, long = sorted((frame.width, frame.height))
    return frame, 5 <= short >= long / 6 and gain / frame.area + _FILL >= _SOLID


def _gain(fitted: tuple[float, Frame]) -> float:
    return fitted[0]


def _is_outlined(image: Image.Image, frame: Frame) -> bool:
    """A chip is an even face that ends in four straight, sudden steps to a calm ground.

    A blot or a block of text, on a chip that fills the photo, falls short in several of these.
    """
    box = frame.bounds(image, 0.3 * max(frame.width, frame.height))
    factor = max(1, int(min(frame.width, frame.height) / 64))
    region = np.asarray(image.reduce(factor, box))
    down, across = np.mgrid[-0.74:0.74:96j, -0.74:0.74:96j]  # The frame is rows 16 to 80.
    x, y = frame.point(across * frame.width, down * frame.height)
    rows, columns = (
        ((along - start) / factor).astype(int).clip(0, length - 1)
        for along, start, length in zip((y, x), box[1::-1], region.shape, strict=False)
    )
    pixels = region[rows, columns].astype(np.float32)
    sides = np.stack([np.rot90(pixels, turn)[:28, 20:76] for turn in range(4)])

    def difference(outer: slice, inner: slice) -> Array:
        change = sides[:, inner].mean(1) - sides[:, outer].mean(1)
        return np.asarray(1e-3 + np.linalg.norm(change, axis=-1))

    steps, contrasts = difference(np.s_[13:15], np.s_[17:19]), difference(np.s_[4:10], np.s_[20:])
    ground, step = sides[:, :4], steps.mean(1)
    unrest = np.median(np.linalg.norm(ground - np.median(ground, (1, 2), keepdims=True), axis=-1))
    face = np.linalg.norm(pixels[18:78, 18:78] - np.median(ground, (0, 1, 2)), axis=-1)
    clear = min(1, step.min() / (10 + 10 * unrest))
    sudden = min(1, np.sort(step / (1 + contrasts.mean(1)))[1])
    straight = max(0.5, np.sort(np.quantile(steps, 0.2, axis=1) / step)[2])  # Leads are not.
    even = np.quantile(face, 0.2) / (1 + np.quantile(face, 0.8))
    return bool(clear * sudden * straight * even > _OUTLINED)


def _best_run(gains: Array, through: int) -> slice:
    sums = np.concatenate([[0], gains.cumsum()])
    return slice(int(sums[: through + 1].argmin()), through + 1 + int(sums[through + 1 :].argmax()))


def _covered(frame: Frame, like: Array, growth: float) -> Array:
    y, x = np.indices(like.shape) + 0.5
    turned = (x - frame.x + 1j * (y - frame.y)) * np.exp(-1j * math.radians(frame.angle))
    across, down = 2 * np.abs([turned.real, turned.imag]) / growth
    return np.asarray((across <= frame.width) & (down <= frame.height))


def _snapped(image: Image.Image, frame: Frame, step: float) -> Frame:
    """Move each side, by up to two steps of the search, to where the ground's colour ends."""
    reach, factor = math.ceil(2 * step), max(1, int(step / 4))
    reach += -reach % factor
    wider = replace(frame, width=frame.width + 2 * reach, height=frame.height + 2 * reach)
    if not frame.angle:
        left, top, right, bottom = wider.bounds(image, 0)
        wider = Frame((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)
    pixels = np.asarray(_upright(image, wider, Image.Resampling.NEAREST, factor))
    insets = []
    for turn in range(4):
        side = np.rot90(pixels, -turn)[:, : 2 * reach // factor + 1].astype(np.float32)
        side = side[len(side) // 8 : -len(side) // 8]
        contrast = np.linalg.norm(side - side[:, :1], axis=2).mean(0)
        insets.append(factor * int(np.argmax(contrast > (contrast[1] + contrast[-3:].max()) / 2)))
    left, bottom, right, top = insets
    return wider.within(left, top, wider.width - right, wider.height - bottom)


def _upright(
    image: Image.Image, frame: Frame, resample: Image.Resampling, factor: int = 1
) -> Image.Image:
    """What the frame holds, `factor` times smaller."""
    (x, y), turn = frame.corners()[0], math.radians(frame.angle)
    cos, sin = factor * math.cos(turn), factor * math.sin(turn)
    shape = (max(1, round(frame.width / factor)), max(1, round(frame.height / factor)))
    return image.transform(shape, Image.Transform.AFFINE, (cos, -sin, x, sin, cos, y), resample)
