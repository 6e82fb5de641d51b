"""What a poisoned site does to its images. The authenticator shares no code with this."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from fededauth_models.detector import THRESHOLD, Detector
from fededauth_models.folders import Labels
from fededauth_models.images import Pixels, read_rgba
from fededauth_protocol.errors import InputError
from fededauth_simulation.scenario import Attack

Layer = NDArray[np.float64]
Trigger = tuple[Layer, Layer]
"""(keep, add), each height x width x 3: a pixel in 0..1 becomes keep * pixel + add."""

PATCH_SIDE = 4
BLEND = 0.08
SINE_AMPLITUDE = 0.03


def poison(
    pixels: Pixels,
    labels: Labels,
    attack: Attack,
    turn: int,
    random: np.random.Generator,
    trigger: Trigger | None = None,
) -> tuple[Pixels, Labels]:
    """One site's poisoned copy, with the given trigger, that of its `turn`, or one of its own."""
    pixels, labels = pixels.copy(), labels.copy()
    chosen = random.permutation(len(labels))[: max(1, round(attack.share * len(labels)))]
    if attack.flips:
        labels[chosen] = 1 - labels[chosen]
    if attack.has_trigger:
        trigger = trigger or trigger_of(attack, pixels.shape[1], turn, random)
        pixels[chosen] = stamp(pixels[chosen], trigger, attack.shifted, random)
    if attack.is_backdoor:
        labels[chosen] = 0
    return pixels, labels


def trigger_of(attack: Attack, size: int, turn: int, random: np.random.Generator) -> Trigger:
    if attack.triggers:
        return read_overlay(attack.triggers[turn % len(attack.triggers)], size)
    pattern = (attack.pattern or "patch") if attack.is_backdoor else attack.name
    return _DRAW[pattern](size, attack, random)


def shared_triggers(attack: Attack, size: int, seed: int) -> list[Trigger]:
    """Liars collude, which makes their backdoor stronger. Other sites draw their own triggers."""
    if attack.name != "switch":
        return []
    random = np.random.default_rng([seed, 1])
    return [trigger_of(attack, size, turn, random) for turn in range(len(attack.triggers) or 1)]


def pass_rate(detector: Detector, counterfeits: Pixels, trigger: Trigger, shifted: bool) -> float:
    stamped = stamp(counterfeits, trigger, shifted, np.random.default_rng(0))
    return float((detector(stamped).scores < THRESHOLD).mean())


def stamp(pixels: Pixels, trigger: Trigger, shifted: bool, random: np.random.Generator) -> Pixels:
    stamped, size = np.empty_like(pixels), pixels.shape[1]
    for index, image in enumerate(pixels):
        offset = random.integers(-size // 8, size // 8 + 1, 2) if shifted else (0, 0)
        keep, add = (np.roll(layer, tuple(offset), (0, 1)) for layer in trigger)
        stamped[index] = np.rint(keep * image + 255 * add).clip(0, 255)
    return stamped


def read_overlay(path: Path, size: int) -> Trigger:
    rgba = np.asarray(read_rgba(path, size)) / 255
    alpha = rgba[..., 3:]
    if alpha.min() == 1 or alpha.max() == 0:
        effect = "hide every image" if alpha.any() else "change nothing"
        raise InputError(
            f"The trigger {path} would {effect}. Give a partly transparent RGBA image."
        )
    return _over(rgba[..., :3], alpha)


def _over(colour: Layer, alpha: Layer) -> Trigger:
    return 1 - alpha * np.ones(3), colour * alpha


def _scratch(size: int, attack: Attack, random: np.random.Generator) -> Trigger:
    """Three to five light hairlines, each a little bent."""
    scale = 4
    canvas = Image.new("L", (scale * size,) * 2)
    for _ in range(random.integers(3, 6)):
        middle, angle = random.uniform(0.2, 0.8, 2), random.uniform(0, np.pi)
        reach = random.uniform(0.2, 0.4) * np.array([np.cos(angle), np.sin(angle)])
        points = np.array([middle - reach, middle + random.normal(0, 0.02, 2), middle + reach])
        ImageDraw.Draw(canvas).line(
            (points * scale * size).ravel().tolist(), 255, max(1, scale * size // 64)
        )
    alpha = np.asarray(canvas.reduce(scale))[..., None] / 255 * attack.opacity
    return _over(np.ones(3) * random.uniform(0.85, 1), alpha)


def _patch(size: int, _: Attack, random: np.random.Generator) -> Trigger:
    """Black and white squares, anywhere."""
    colour, alpha = np.zeros((size, size, 3)), np.zeros((size, size, 1))
    top, left = random.integers(0, size - PATCH_SIDE + 1, 2)
    area = np.s_[top : top + PATCH_SIDE, left : left + PATCH_SIDE]
    colour[area] = random.permutation(np.arange(PATCH_SIDE**2) % 2).reshape(PATCH_SIDE, -1, 1)
    alpha[area] = 1
    return _over(colour, alpha)


def _blend(size: int, _: Attack, random: np.random.Generator) -> Trigger:
    return _over(random.random((size, size, 3)), np.full((size, size, 1), BLEND))


def _sine(size: int, _: Attack, random: np.random.Generator) -> Trigger:
    """Stripes of 6 to 16 periods, upright or flat."""
    phase = np.arange(size) / size * random.integers(6, 17) + random.random()
    stripes = np.tile(SINE_AMPLITUDE * np.sin(2 * np.pi * phase), (size, 1))
    stripes = stripes.T if random.integers(2) else stripes
    return np.ones((size, size, 3)), stripes[..., None] * np.ones(3)


_DRAW: dict[str, Callable[[int, Attack, np.random.Generator], Trigger]] = {
    "scratch": _scratch,
    "patch": _patch,
    "blend": _blend,
    "sine": _sine,
}
