"""What the coordinator learns about a model in training from its own images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fededauth_coordinator.config import MIN_VALIDATION_PER_CLASS
from fededauth_models.classifier import Classifier
from fededauth_models.folders import ImageSet, read_both_classes
from fededauth_models.metrics import measure
from fededauth_models.training import augment
from fededauth_protocol.release import Metrics
from fededauth_protocol.subject import Subject
from fededauth_protocol.tensors import Tensors

MAX_WATCHED = 128
"""Images behind a point of the learning curve."""
MAX_KEPT_APART = 2000
PROBE_IMAGES = (10, 18)
"""Of each class."""


class Validation:
    """Half of each class watches training. The other half is kept for the release's record."""

    def __init__(self, folder: Path, subject: Subject) -> None:
        images = read_both_classes(folder, subject, MIN_VALIDATION_PER_CLASS)
        by_class = np.argsort(images.labels, kind="stable")
        self.watched = images.subset(by_class[::2])
        self.kept_apart = first_of_each_class(images.subset(by_class[1::2]), MAX_KEPT_APART)


def first_of_each_class(images: ImageSet, total: int) -> ImageSet:
    """With the classes taking turns, so that any run of them is a fair batch."""
    ranks = np.where(images.labels, images.labels.cumsum(), (1 - images.labels).cumsum())
    return images.subset(np.argsort(ranks, kind="stable")[:total])


def log_loss(network: Classifier, images: ImageSet) -> float:
    return measure(images.labels, np.nan_to_num(network.scores(images.pixels))).log_loss


class Examiner:
    """It holds one network, so its methods must not run at the same time.

    BatchNorm takes its statistics from the images in hand. The sites' lag the weights by a
    round, which would look like harm.
    """

    def __init__(self, watched: ImageSet, frozen: Tensors, weights: Tensors) -> None:
        self._watched = watched
        self._network = Classifier(frozen | weights)
        self._network.prepare(frozen)

    def is_sound(self, weights: Tensors) -> bool:
        """Finite weights can still give NaN."""
        self._network.eval().load(weights)
        finite = all(np.isfinite(tensor).all() for tensor in weights.values())
        return finite and bool(np.isfinite(self._network.scores(self._watched.pixels[:1])))

    def watch(self, weights: Tensors) -> Metrics:
        images = first_of_each_class(self._watched, MAX_WATCHED)
        self._network.train().load(weights)
        return measure(images.labels, np.nan_to_num(self._network.scores(images.pixels), nan=0.5))

    def probe(self, weights: Tensors, number: int, random: np.random.Generator) -> Probe:
        """Fresh images in each round, so that a site cannot fit itself to them."""
        watched = self._watched
        rows = np.concatenate(
            [
                random.permutation(np.flatnonzero(watched.labels == label))[:count]
                for label, count in enumerate(PROBE_IMAGES)
            ]
        )
        pixels = torch.from_numpy(augment(watched.pixels[rows], random))
        labels, network = torch.from_numpy(watched.labels[rows]).float(), self._network
        network.train().load(weights)
        logits = network(pixels)
        trained = {name: t for name, t in network.tensors.items() if t.requires_grad}
        gradients = torch.autograd.grad(logits[labels == 1].mean(), [*trained.values()])
        length = nn.utils.get_total_norm(gradients).clamp_min(1e-12)
        direction = {
            name: (gradient / length).contiguous().numpy()
            for name, gradient in zip(trained, gradients, strict=True)
        }
        return Probe(number, network, pixels, labels, direction, _log_loss(logits, labels))


@dataclass(frozen=True)
class Probe:
    """A few validation images, and how the round's base model answers them."""

    round: int
    network: Classifier
    pixels: Tensor
    labels: Tensor
    direction: Tensors
    """The unit change of weights that raises the counterfeits' mean logit fastest."""
    log_loss: float

    def lean(self, delta: Tensors) -> float:
        return -sum(float(np.vdot(along, delta[name])) for name, along in self.direction.items())

    @torch.no_grad()
    def rise(self, weights: Tensors) -> float:
        """In log-loss, from the base model to these weights."""
        self.network.train().load(weights)
        return _log_loss(self.network(self.pixels), self.labels) - self.log_loss


def _log_loss(logits: Tensor, labels: Tensor) -> float:
    loss = nn.functional.binary_cross_entropy_with_logits(logits.detach(), labels)
    return float(loss.nan_to_num(nan=1e9, posinf=1e9))
