"""The coordinates in which detectors see images, all fixed by the golden set."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fededauth_models.embedding import split
from fededauth_protocol.tensors import Array, Tensors

COARSE = 16
FINGERPRINT = 128


@dataclass(frozen=True)
class View:
    """Some images. Every array has them along its first axis."""

    labels: Array
    """0 for authentic, 1 for counterfeit, as the site says."""
    features: Array
    """The encoder's features, standardised."""
    coarse: Array
    """A unit vector in the main directions in which authentic chips vary: a part's looks."""
    fine: Array
    """A unit vector in the directions in which they hardly vary. Zero where not `checkable`."""
    checkable: Array
    """Whether the golden set has images of this class."""
    sketches: Tensors
    """Empty with an encoder that has none."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Array) -> Self:
        arrays = (self.labels, self.features, self.coarse, self.fine, self.checkable)
        labels, features, coarse, fine, checkable = (array[rows] for array in arrays)
        sketches = {name: sketch[rows] for name, sketch in self.sketches.items()}
        return type(self)(labels, features, coarse, fine, checkable, sketches)


@dataclass(frozen=True)
class Space:
    sketched: Array
    centre: Array
    scale: Array
    known: Array
    """For each class, whether the golden set has it."""
    class_means: Array
    whitener: Array

    def standardise(self, embeddings: Array) -> Array:
        features, _ = split(embeddings, sketched=bool(self.sketched))
        standard: Array = (features - self.centre) / self.scale
        return standard

    def view(self, embeddings: Array, labels: Array, whitened: Array | None = None) -> View:
        """Golden images come already `whitened`, by a fit that left them out."""
        features = self.standardise(embeddings)
        if whitened is None:
            whitened = (features - self.class_means[labels]) @ self.whitener
        checkable = self.known[labels]
        coarse, fine = (unit(part) * checkable[:, None] for part in np.split(whitened, [COARSE], 1))
        _, sketches = split(embeddings, sketched=bool(self.sketched))
        return View(labels, features, coarse, fine, checkable, sketches)

    def fingerprints(self, features: Array) -> Array:
        """Two unit vectors an image, [image, 2, length], whatever its label.

        The first, of fine directions, stays put when the photo is jittered. The second, of plain
        features, stays put when noise is added to the embedding.
        """
        length = min(FINGERPRINT, self.whitener.shape[1] - COARSE)
        plain = np.linspace(0, features.shape[1] - 1, length).astype(int)
        parts = (features @ self.whitener[:, COARSE : COARSE + length], features[:, plain])
        return unit(np.stack(parts, 1))

    def map(self, features: Array) -> Array:
        """The two main directions."""
        points: Array = features @ self.whitener[:, :2]
        return points


def unit(vectors: Array) -> Array:
    scaled: Array = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)
    return scaled


def mean_similarity(vectors: Array) -> Array:
    """Each vector's mean dot product with the others."""
    means: Array = (vectors @ vectors.sum(0) - np.square(vectors).sum(1)) / max(1, len(vectors) - 1)
    return means
