"""The golden set, photographed again as honest labs might have: all that detectors learn from."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.cluster import KMeans

from fededauth_authenticator import alterations
from fededauth_authenticator.encoder import Encoder
from fededauth_authenticator.space import COARSE, Space, View, unit
from fededauth_models.embedding import STATISTICS, split
from fededauth_models.folders import ImageSet
from fededauth_models.optics import photograph
from fededauth_protocol.tensors import Array

FOLDS = 5
COPIES = 6
UNALTERED = 2
"""Copy 0 is the golden set itself, and copy 1 its mirror image. The others have cameras."""

Moments = tuple[int, Array, Array]
"""Of some vectors: their count, their sum, and the sum of their outer products."""

_CAMERAS_PER_COPY = 8
_CLUSTER_SIZE = 40
_COARSE_WEIGHT = 0.15
_STATISTIC_WEIGHT = 4  # They are few beside the ViT's features, so a ridge would mute them.
_FINE_FROM, _FINE = 128, 512
_WHITENING_RIDGE = 0.05


class Rehearsal:
    """`images` has every golden image `COPIES` times, copy after copy."""

    def __init__(self, golden: ImageSet, encoder: Encoder, seed: int = 0) -> None:
        self._encoder, self.seed, self.count = encoder, seed, len(golden)
        random = np.random.default_rng(seed)
        labels = np.tile(golden.labels, COPIES)
        by_class = np.argsort(golden.labels + random.random(self.count))
        self.folds = np.tile(np.argsort(by_class) % FOLDS, COPIES)
        """An image and all its copies are in one fold."""
        self.golden_embeddings = encoder.embed(golden.pixels)
        features, _ = split(self.golden_embeddings, sketched=encoder.sketched)
        self._shots, self.groups = _reshoot(golden, _clusters(features, golden.labels), random)
        """`groups` is [copy, image]. A group shares a look-alike cluster, a camera or both."""
        embeddings = np.concatenate(
            [self.golden_embeddings, encoder.embed(self._shots[self.count :])]
        )
        self.space, whitened = self._fit_space(embeddings, labels, random)
        self.memo: dict[object, Any] = {}
        """For detectors that share costly work."""
        self.images: View = self.space.view(embeddings, labels, whitened)

    def stamped(self, trigger: alterations.Trigger, random: np.random.Generator) -> Array:
        """The features of each golden image, in a random copy, with a trigger on it."""
        copy = random.choice(COPIES, self.count, p=[0.25, 0.25, 0.125, 0.125, 0.125, 0.125])
        shots = self._shots[copy * self.count + np.arange(self.count)]
        return self.space.standardise(
            self._encoder.embed(alterations.stamp(shots, trigger, random))
        )

    @cached_property
    def moments_by_class(self) -> list[list[Moments]]:
        """[class][fold], of the honest features."""
        images = self.images
        return [
            fold_moments(images.features[rows], self.folds[rows])
            for rows in (images.labels == 0, images.labels == 1)
        ]

    def honest_sites(self, size: int, count: int) -> Iterator[Array]:
        """Rows of `images` for hard honest sites: an image's look-alikes, or a run of groups."""
        random = np.random.default_rng([self.seed, size])
        labels = self.images.labels[: self.count]
        for _ in range(count):
            copy = random.integers(COPIES)
            if copy < UNALTERED and random.random() < 0.8:
                nearness = self._nearness[copy]
                rows = np.argsort(-nearness[random.integers(self.count)])[:size]
                rank = -nearness[rows].sum(0)
            else:
                groups = self.groups[copy]
                rank = random.permutation(groups.max() + 1)[groups] + random.random(self.count)
                if random.random() < 0.3 and size <= _CLUSTER_SIZE:
                    rank += self.count * (labels != random.integers(2))
            yield copy * self.count + np.argsort(rank)[:size]

    @cached_property
    def _nearness(self) -> Array:
        coarse, fine = (
            part[: UNALTERED * self.count].reshape(UNALTERED, self.count, -1)
            for part in (self.images.coarse, self.images.fine)
        )
        nearness: Array = _COARSE_WEIGHT * coarse @ coarse.mT + fine @ fine.mT
        return nearness

    def _fit_space(
        self, embeddings: Array, labels: Array, random: np.random.Generator
    ) -> tuple[Space, Array]:
        """Whitening by the authentic covariance, and each image whitened without its fold.

        The fine part is a random projection of all the components from `_FINE_FROM` on.
        """
        sketched = self._encoder.sketched
        features, _ = split(embeddings, sketched=sketched)
        scale = features.std(0) + np.float32(1e-6)
        if sketched:
            scale[-STATISTICS:] /= _STATISTIC_WEIGHT
        known = np.bincount(labels, minlength=2) > 0
        blank = np.empty(0)
        space = Space(np.array(sketched), features.mean(0), scale, known, blank, blank)
        features = space.standardise(embeddings)
        means = np.stack([features[labels == label * known[label]].mean(0) for label in (0, 1)])
        centred, authentic, width = features - means[labels], labels == 0, features.shape[1]
        moments = fold_moments(centred[authentic], self.folds[authentic])

        def components(moments: Moments) -> tuple[Array, Array]:
            values, vectors = linalg.eigh(moments[2] / moments[0], driver="evd")
            vectors = np.ascontiguousarray(vectors[:, ::-1])
            return vectors / np.sqrt(values[::-1] + np.float32(_WHITENING_RIDGE)), vectors

        coarse = components(add_moments(moments))[0][:, :COARSE]
        first = min(_FINE_FROM, authentic.sum() // COPIES // 3, width // 2)
        mixing = random.standard_normal((width, min(_FINE, width)), np.float32)
        mixing = linalg.qr(mixing, mode="economic")[0]
        whitened, maps = np.empty((len(labels), COARSE + mixing.shape[1]), np.float32), []
        for fold in range(FOLDS):
            scaled, vectors = components(add_moments(moments, without=fold))
            maps.append(np.hstack([coarse, scaled[:, first:] @ (vectors[:, first:].T @ mixing)]))
            whitened[self.folds == fold] = centred[self.folds == fold] @ maps[-1]
        return replace(space, class_means=means, whitener=np.mean(maps, 0)), whitened


def fold_moments(vectors: Array, folds: Array) -> list[Moments]:
    parts = (vectors[folds == fold] for fold in range(FOLDS))
    return [(len(part), part.sum(0), part.T @ part) for part in parts]


def add_moments(moments: list[Moments], without: int | None = None) -> Moments:
    counts, sums, outers = zip(
        *(m for fold, m in enumerate(moments) if fold != without), strict=True
    )
    return sum(counts), sum(sums[1:], sums[0]), sum(outers[1:], outers[0])


def _clusters(features: Array, labels: Array) -> Array:
    """Look-alikes, with the class means removed. They stand in for makers, which are not known."""
    features = features / (features.std(0) + 1e-6)
    for label in np.unique(labels):
        features[labels == label] -= features[labels == label].mean(0)
    means = KMeans(max(2, len(labels) // _CLUSTER_SIZE), n_init=1, random_state=0)
    clusters: Array = means.fit_predict(unit(features))
    return clusters


def _reshoot(golden: ImageSet, clusters: Array, random: np.random.Generator) -> tuple[Array, Array]:
    images, count = golden.pixels, len(golden)
    turns = (images, images[:, :, ::-1], images[:, ::-1], images[:, ::-1, ::-1])
    shots, groups = [*turns[:UNALTERED]], [clusters] * UNALTERED
    for copy, turned in enumerate(turns):
        order = random.permutation(count)
        if copy % 2:  # Each of these cameras sees only a few clusters.
            order = order[np.argsort(random.permutation(count)[clusters[order]], kind="stable")]
        shot, group = np.empty_like(images), np.empty(count, int)
        for camera, rows in enumerate(np.array_split(order, _CAMERAS_PER_COPY)):
            shot[rows], group[rows] = photograph(turned[rows], random), camera
        shots.append(shot)
        groups.append(group)
    return np.concatenate(shots), np.stack(groups)
