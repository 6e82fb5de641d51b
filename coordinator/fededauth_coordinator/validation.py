"""What the coordinator does with its own images: probe a model, chart it, and release it."""

import time
from pathlib import Path

import numpy as np

from fededauth_coordinator.config import MIN_VALIDATION_PER_CLASS
from fededauth_models.classifier import Classifier
from fededauth_models.deltas import narrow
from fededauth_models.folders import read_both_classes
from fededauth_models.metrics import measure
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.federation import Trust
from fededauth_protocol.names import digest_of
from fededauth_protocol.release import Metrics, Release
from fededauth_protocol.subject import Subject
from fededauth_protocol.tensors import Tensors, pack


class Validation:
    """Half of each class watches training. The other half is kept for the release's record."""

    def __init__(self, folder: Path, subject: Subject) -> None:
        images = read_both_classes(folder, subject, MIN_VALIDATION_PER_CLASS)
        by_class = np.argsort(images.labels, kind="stable")
        self.watched, self.kept_apart = (
            (images.pixels[half], images.labels[half]) for half in (by_class[::2], by_class[1::2])
        )


class Examiner:
    """It holds one network, so its methods must not run at the same time."""

    def __init__(self, validation: Validation, frozen: Tensors, weights: Tensors) -> None:
        self._validation, self._frozen = validation, frozen
        self._network = Classifier(frozen | weights)

    def is_sound(self, weights: Tensors) -> bool:
        """Finite weights can still give NaN, or overflow the float16 that sites are sent."""
        sent = narrow(weights)
        self._network.load(sent)
        finite = all(self._network.tensors[name].isfinite().all() for name in sent)
        return finite and bool(np.isfinite(self._network.scores(self._validation.watched[0][:1])))

    def watch(self, weights: Tensors) -> Metrics:
        pixels, labels = self._validation.watched
        self._network.load(weights)
        return measure(labels, np.nan_to_num(self._network.scores(pixels), nan=0.5))

    def release(self, weights: Tensors, rounds: int, trust: Trust) -> tuple[Release, bytes]:
        self._network.load(weights)
        model = self._network.to_onnx(trust.image_size)
        pixels, labels = self._validation.kept_apart
        record = Release(
            federation=trust.federation,
            rounds=rounds,
            created=time.time(),
            model=digest_of(model),
            weights=digest_of(pack(self._frozen | weights)),
            image_size=trust.image_size,
            classes=trust.classes,
            validation=measure(labels, OnnxModel(model, trust.image_size)(pixels)[:, 1]),
        )
        return record, model
