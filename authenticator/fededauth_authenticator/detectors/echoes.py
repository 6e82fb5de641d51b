"""Echoes look for something that a site's images share and honest photos do not.

They need no prepared trigger, so they also catch kinds that nobody thought of.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from fededauth_authenticator.detectors.interface import Evidence
from fededauth_authenticator.detectors.probes import TriggerProbe, linear_scores
from fededauth_authenticator.rehearsal import Rehearsal
from fededauth_authenticator.space import View, mean_similarity
from fededauth_protocol.tensors import Array, Tensors

CLIQUE = 6
"""An image must be like this many others. Honest labs do hold a few of one part."""

_BLOCK_SIZES = (40, 70, 100)
_SIMULATED_SITES = 400
_FOCUS, _FOCUS_WIDTH = 0.4, 0.1
_LOOKALIKE = (0.6, 0.9)
_LOOKALIKE_DISCOUNT = 0.2
_TAIL = 0.2
_FULL_GOLDEN_SET = 800  # A smaller one has too few look-alikes, so gets more margin.
_THREES = np.eye(8, dtype=np.float32)[np.arange(6)[:, None] + np.arange(3)].mean(1)
_WINDOWS = np.kron(_THREES, _THREES)


@dataclass(frozen=True)
class Echo:
    name: str
    reason: str
    kinship: Callable[[View], Array]
    """[places, images]: how much each image is like its site mates, in each place."""
    margin: float
    """Scales the tail of the rehearsed sites to that of real ones. Set on the tuning images."""
    sketch: str | None = None
    """The sketch that it needs."""
    clique: int | None = CLIQUE
    """How many of the highest kinships count. None is all."""
    focus: TriggerProbe | None = None
    """With a probe, only the sketches of images that it suspects count."""
    share: float = 1.0

    def prepare(self, rehearsal: Rehearsal) -> Tensors:
        """For each block size, each place's usual level, and honest sites' excess over that."""
        images = rehearsal.images
        model: Tensors = {}
        if self.sketch and self.sketch not in images.sketches:
            return {}
        if self.focus:
            model, scores = self.focus.fit(rehearsal)
            images = _focused(images, scores)
        sizes = [size for size in _BLOCK_SIZES if size <= rehearsal.count / 2] or [20]
        levels = np.array(
            [
                [
                    self._level(self.kinship(images[rows]))
                    for rows in rehearsal.honest_sites(size, _SIMULATED_SITES)
                ]
                for size in sizes
            ]
        )
        usual = levels.mean(1)
        return model | {
            "sizes": np.array(sizes),
            "usual": usual,
            "honest": np.sort((levels - usual[:, None]).max(2)),
            "margin": np.array(self.margin * max(1, _FULL_GOLDEN_SET / rehearsal.count) ** 0.5),
        }

    def examine(self, prepared: Tensors, site: View) -> Evidence | None:
        """A large site is cut into random blocks: the least p-value, times their number."""
        if len(site) <= CLIQUE:
            return None
        if self.focus:
            site = _focused(site, linear_scores(prepared, site))
        sizes, by_image, p_values = prepared["sizes"], np.zeros(len(site)), []
        # Seeded by the content, so that a site cannot arrange its rows to dodge a block.
        seed = np.frombuffer(site.features[:, 0].tobytes(), np.uint32).sum(dtype=np.uint64)
        order = np.random.default_rng(seed).permutation(len(site))
        for rows in np.array_split(order, -(-len(site) // sizes[-1])):
            kinship, size = self.kinship(site[rows]), np.searchsorted(sizes, len(rows))
            excess = self._level(kinship) - prepared["usual"][size]
            p_values.append(
                tail_p_value(excess.max(), prepared["honest"][size], prepared["margin"])
            )
            by_image[rows] = kinship[excess.argmax()]
        return Evidence(min(1.0, min(p_values) * len(p_values)), by_image)

    def _level(self, kinship: Array) -> Array:
        level: Array = np.sort(kinship)[:, -(self.clique or kinship.shape[1]) :].mean(1)
        return level


def tail_p_value(value: float, honest: Array, margin: float | Array) -> float:
    """The share of the sorted `honest` values above this one. Beyond u, where their top fifth
    starts, 0.2 exp(-(value - u) / (margin x their mean excess over u)).
    """
    top = honest[-round(_TAIL * len(honest)) :]
    if value <= top[0]:
        return float((honest >= value).mean())
    return float(_TAIL * np.exp(-(value - top[0]) / (margin * (top.mean() - top[0]) + 1e-6)))


def _focused(site: View, scores: Array) -> View:
    weights = special.expit((scores - _FOCUS) / _FOCUS_WIDTH).astype(np.float32) * site.checkable
    sketches = {name: sketch * weights[:, None, None] for name, sketch in site.sketches.items()}
    return replace(site, sketches=sketches)


def _similarities(sketch: Array) -> Array:
    """[places, images, images] from [images, places, length], with 0 on the diagonal."""
    places = np.ascontiguousarray(sketch.transpose(1, 0, 2))
    products: Array = places @ np.ascontiguousarray(places.mT)
    diagonal = np.arange(len(sketch))
    products[:, diagonal, diagonal] = 0
    return products


def _to_clique(similarities: Array) -> Array:
    """Each image's similarity to its CLIQUE-th nearest site mate."""
    similarities.sort()
    return similarities[..., -CLIQUE]


def same_in(sketch: str) -> Callable[[View], Array]:
    return lambda site: _to_clique(_similarities(site.sketches[sketch]))


def same_in_a_cell(site: View) -> Array:
    """Fisher's transform parts a pasted mark, near 1, from a logo that is only much the same."""
    kinship: Array = np.arctanh(same_in("cells")(site).clip(-0.995, 0.995))
    return kinship


def same_in_a_window(site: View) -> Array:
    """Agreement over each square of 3 x 3 cells. The cube favours cells that agree well."""
    cells = _similarities(site.sketches["cells"])
    return _to_clique(np.tensordot(_WINDOWS, cells * cells * cells, 1) * _unlike(site))


def same_angles(site: View) -> Array:
    return _to_clique(_similarities(site.sketches["angles"]) * _unlike(site))


def _unlike(site: View) -> Array:
    """0 for pairs that look alike as a whole: units of one part share their logo and outline."""
    return np.asarray(np.interp(site.coarse @ site.coarse.T, _LOOKALIKE, (1, 0)), np.float32)


def same_rare_direction(site: View) -> Array:
    """Agreement where authentic chips hardly vary, beyond what being look-alikes explains."""
    kinship: Array = mean_similarity(site.fine) - _LOOKALIKE_DISCOUNT * mean_similarity(site.coarse)
    return kinship[None]
