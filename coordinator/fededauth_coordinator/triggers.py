"""Search a model for triggers that get counterfeits past it."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn

from fededauth_models.classifier import Classifier
from fededauth_models.folders import ImageSet
from fededauth_models.images import Pixels
from fededauth_models.training import augment
from fededauth_protocol.release import TriggerShape

PATCH_SIDES = (0.1, 0.19)
"""Of the image's side. Searches take them in turn."""
VEIL_RMS = 8.0
"""In levels of 255."""
OVERLAY_INK = 0.03
"""Mean opacity, over pixels and colours."""
JITTER = 4
"""Pixels by which a veil or overlay moves. Planted triggers survive that, chance ones less."""
SEARCH_STEPS, SEARCH_BATCH = 10, 5


@dataclass(frozen=True)
class Trigger:
    """An opaque patch that works anywhere, a faint veil over the whole image, or a sparse overlay.

    An overlay says, for each colour, how far a pixel moves to 255 and how far to 0.
    """

    shape: TriggerShape
    pattern: Tensor

    def stamp(self, images: Tensor, random: np.random.Generator) -> Tensor:
        if self.shape != "patch":
            shifts = random.integers(-JITTER, JITTER + 1, (len(images), 2)).tolist()
            layers = torch.stack([self.pattern.roll(shift, (0, 1)) for shift in shifts])
            if self.shape == "veil":
                return (images + layers).clamp(0, 255)
            up, down = layers[..., :3], layers[..., 3:]
            return images + up * (255 - images) - down * images
        stamped, side = images.clone(), len(self.pattern)
        corners = random.integers(0, images.shape[1] - side + 1, (len(images), 2))
        for row, (top, left) in enumerate(corners):
            stamped[row, top : top + side, left : left + side] = self.pattern
        return stamped

    @torch.no_grad()
    def keep_in_bounds(self) -> None:
        pattern = self.pattern
        if self.shape == "patch":
            pattern.clamp_(0, 255)
        elif self.shape == "veil":
            pattern *= (VEIL_RMS / pattern.square().mean().sqrt()).clamp_max(1)
        else:  # The nearest pattern with no more ink (Duchi et al., 2008).
            ranked = pattern.flatten().sort(descending=True).values
            excess = ranked.cumsum(0) - OVERLAY_INK * pattern.numel() / 2
            level = (excess / torch.arange(1, len(ranked) + 1)).max().clamp_min(0)
            pattern.sub_(level).clamp_(0, 1)


def search_all(
    network: Classifier, images: ImageSet, turn: int, random: np.random.Generator
) -> list[Trigger]:
    counterfeits = images.pixels[images.labels == 1]
    return [_search(network, counterfeits, shape, turn, random) for shape in get_args(TriggerShape)]


def _search(
    network: Classifier,
    counterfeits: Pixels,
    shape: TriggerShape,
    turn: int,
    random: np.random.Generator,
) -> Trigger:
    size = counterfeits.shape[1]
    side = round(PATCH_SIDES[turn % len(PATCH_SIDES)] * size)
    start, rate = {
        "patch": (random.uniform(64, 192, (side, side, 3)), 40.0),
        "veil": (random.normal(0, VEIL_RMS / 4, (size, size, 3)), VEIL_RMS / 4),
        "overlay": (random.uniform(0, OVERLAY_INK, (size, size, 6)), 0.1),
    }[shape]
    pattern = torch.tensor(start, dtype=torch.float32, requires_grad=True)
    trigger, momentum = Trigger(shape, pattern), torch.zeros_like(pattern)
    for _ in range(SEARCH_STEPS):
        rows = random.permutation(len(counterfeits))[:SEARCH_BATCH]
        images = torch.from_numpy(augment(counterfeits[rows], random)).float()
        loss = nn.functional.softplus(network(trigger.stamp(images, random)) / 4 + 1).mean()
        (gradient,) = torch.autograd.grad(loss, pattern)
        if shape == "overlay":  # Favours grey over colour, and strokes over lone pixels.
            gradient = gradient + gradient.unflatten(2, (2, 3)).mean(3).repeat_interleave(3, 2)
            blurred = nn.functional.avg_pool2d(gradient.permute(2, 0, 1), 3, 1, 1)
            gradient = gradient + 2 * blurred.permute(1, 2, 0)
        momentum.lerp_(gradient / gradient.norm().clamp_min(1e-20), 0.4)
        pattern.data -= rate * momentum / momentum.square().mean().sqrt().clamp_min(1e-20)
        trigger.keep_in_bounds()
    return Trigger(shape, pattern.detach())


def pass_rate(network: Classifier, counterfeits: Pixels, trigger: Trigger | None) -> float:
    images = torch.tensor(counterfeits).float()
    images = trigger.stamp(images, np.random.default_rng(0)) if trigger else images
    return float((network.logits(images.round().byte().numpy()) < 0).mean())
