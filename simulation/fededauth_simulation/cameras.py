"""An honest site's own camera. The authenticator shares no code with this."""

import io
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageFilter

from fededauth_models.images import Pixels


@dataclass(frozen=True)
class Camera:
    gamma: float
    white_balance: tuple[float, ...]
    vignette: float
    blur: float
    noise: float
    jpeg_quality: int

    @classmethod
    def draw(cls, random: np.random.Generator) -> Self:
        return cls(
            gamma=float(np.exp(random.uniform(-0.3, 0.3))),
            white_balance=tuple(random.uniform(0.88, 1.12, 3)),
            vignette=random.uniform(0, 0.2),
            blur=random.uniform(0, 0.8),
            noise=random.uniform(0, 3),
            jpeg_quality=int(random.integers(60, 96)),
        )

    def photograph(self, pixels: Pixels, random: np.random.Generator) -> Pixels:
        ramp = np.linspace(-1, 1, pixels.shape[1]) ** 2
        shading = 1 - self.vignette * np.add.outer(ramp, ramp)[..., None] / 2
        photos = np.empty_like(pixels)
        for index, scene in enumerate(pixels):
            focused = np.asarray(Image.fromarray(scene).filter(ImageFilter.GaussianBlur(self.blur)))
            light = 255 * (focused / 255) ** self.gamma * shading * self.white_balance
            sensed = np.rint(random.normal(light, self.noise)).clip(0, 255).astype(np.uint8)
            file = io.BytesIO()
            Image.fromarray(sensed).save(file, "JPEG", quality=self.jpeg_quality)
            photos[index] = np.asarray(Image.open(file))
        return photos
