"""A site's part of a round."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from fededauth_models.classifier import Classifier
from fededauth_models.folders import Labels
from fededauth_models.images import Pixels, Stack
from fededauth_models.muon import Muon
from fededauth_models.optics import photograph, quantise
from fededauth_protocol.errors import InputError
from fededauth_protocol.messages import Recipe
from fededauth_protocol.tensors import Array, Layout, Tensors, layout_of, require_layout

_MOST_REPEATS = 4
_SHIFT = 0.09
"""Of the image's side."""


class Trainer:
    """Keeps the network and its frozen weights from round to round. It keeps no site's data."""

    def __init__(self, frozen: Tensors, model: Tensors, threads: int = 0) -> None:
        if threads:
            torch.set_num_threads(threads)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._layout: Layout = layout_of(model)
        self._network = Classifier(frozen | model)
        self._network.prepare(frozen, self.device)

    def train(
        self,
        model: Tensors,
        pixels: Stack,
        labels: Labels,
        recipe: Recipe,
        after_step: Callable[[], None] = lambda: None,
    ) -> Tensors:
        """Returns the trained weights less `model`."""
        require_layout(model, self._layout)
        if len(labels) < 2:
            raise InputError("training needs at least 2 images")
        network = self._network
        network.load(model)
        start = {name: network.tensors[name].detach().clone() for name in model}
        network.train()
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        filters = Muon(network, recipe.learning_rate)
        rest = torch.optim.Adam(
            [one for one in trained if one.ndim < 4], recipe.learning_rate, fused=True
        )
        random = np.random.default_rng(recipe.seed)
        for _ in range(recipe.epochs):
            for batch in deal_batches(labels, recipe, random):
                shown = augment(pixels[batch], random, recipe.camera_share, recipe.jitter_share)
                images = torch.from_numpy(shown).to(self.device)
                truth = torch.from_numpy(labels[batch]).to(self.device, torch.float32)
                targets = truth + recipe.label_smoothing * (1 - 2 * truth)
                logits = network(images)
                network.zero_grad()
                nn.functional.binary_cross_entropy_with_logits(logits, targets).backward()
                filters.step()
                rest.step()
                after_step()
        return {
            name: (network.tensors[name].detach() - before).contiguous().cpu().numpy()
            for name, before in start.items()
        }


def deal_batches(labels: Labels, recipe: Recipe, random: np.random.Generator) -> list[Array]:
    """One epoch, with the classes half and half in every batch.

    BatchNorm centres a batch, so any other mix would shift the logits, and the site would teach
    the model to undo that. An image of the rarer class is used up to `_MOST_REPEATS` times.
    """
    total = min(len(labels), recipe.max_images)
    rare, common = sorted(
        (random.permutation(np.flatnonzero(labels == label)) for label in random.permutation(2)),
        key=len,
    )
    rare = np.resize(rare, min(total // 2, _MOST_REPEATS * len(rare)))
    chosen = np.concatenate([rare, common[: total - len(rare)]])
    count = recipe.batches(len(chosen))
    return [chosen[first::count] for first in random.permutation(count)]


def augment(
    pixels: Pixels, random: np.random.Generator, camera_share: float = 0, jitter_share: float = 0
) -> Pixels:
    """Turn and mirror each image at random: a mark has no upright.

    Without other cameras, the model leans on fine grain that compression wipes out. They
    all compress, so that it can tell their images from those whose grain can be trusted.
    """
    turned = [np.rot90(image, int(random.integers(4))) for image in pixels]
    images = np.stack([image[::-1] if random.integers(2) else image for image in turned])
    if jitter_share:
        for row in np.flatnonzero(random.random(len(images)) < jitter_share):
            images[row] = _jittered(images[row], random)
    if camera_share:
        for row in np.flatnonzero(random.random(len(images)) < camera_share):
            images[row] = photograph(images[row, None], random, lossless=0)[0]
    return images


def _jittered(image: Pixels, random: np.random.Generator) -> Pixels:
    """Shifted by whole pixels, which keeps the grain, with its colours shuffled and scaled."""
    size, reach = len(image), round(_SHIFT * len(image))
    padded = np.pad(image, ((reach, reach), (reach, reach), (0, 0)), "reflect")
    top, left = random.integers(2 * reach + 1, size=2)
    moved = padded[top : top + size, left : left + size, random.permutation(3)]
    return quantise(moved / 255 * random.uniform(0.7, 1.3))
