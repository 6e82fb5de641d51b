"""How the detector is trained: the settings, and a round's recipe from them. No torch."""

import math
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from fededauth_protocol.files import Settings
from fededauth_protocol.messages import MAX_INPUT_SIZE, MAX_SITE_IMAGES, Precision, Recipe

_FINAL_RATE = 0.02
_SMALLEST_DEFAULT_INPUT = 128


class TrainingSettings(Settings, frozen=True):
    model: str = "resnet18.tv_in1k"
    weights: Path | None = None
    input_size: Annotated[int, Meta(ge=32, le=MAX_INPUT_SIZE)] | None = None
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 2.4e-3
    batch_size: Annotated[int, Meta(ge=2, le=1024)] = 16
    epochs: Annotated[int, Meta(ge=1, le=100)] = 1
    max_images: Annotated[int, Meta(ge=2, le=MAX_SITE_IMAGES)] = 256
    camera_share: Annotated[float, Meta(ge=0, le=1)] = 0.1
    jitter_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    label_smoothing: Annotated[float, Meta(ge=0, lt=0.5)] = 0.0
    freeze: bool = True
    precision: Precision = "int8"
    server_momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.5

    def side(self, image_size: int) -> int:
        """At 64 px, marks are finer than anything that the pretrained filters look for."""
        return self.input_size or max(_SMALLEST_DEFAULT_INPUT, image_size)

    def recipe(self, progress: float, images: int, seed: int) -> Recipe:
        """The rate and the cameras' share fall along a cosine as `progress` goes from 0 to 1."""
        decay = _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2
        return Recipe(
            learning_rate=self.learning_rate * decay,
            batch_size=self.batch_size,
            epochs=self.epochs,
            max_images=max(2, min(self.max_images, images)),
            seed=seed,
            camera_share=self.camera_share * decay,
            jitter_share=self.jitter_share,
            label_smoothing=self.label_smoothing,
            precision=self.precision,
        )
