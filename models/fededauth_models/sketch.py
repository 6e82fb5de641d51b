"""Fixed measurements of fine detail, which go beside a ViT's features. Nothing here is trained.

Pooling over a ViT's tokens loses where a mark is and which way it runs, and that is just what
gives a repeated trigger away. None of these holds an image's brightness or colour.
"""

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor, nn

from fededauth_models.embedding import SKETCHES, STRONGEST_LINES

SIDE = 64
_CELL = 8
_SLOWEST_WAVE = 5  # Slower ones are lighting.
_SEGMENT = 12


class Sketch(nn.Module):
    """From float [batch, 3, size, size] in grey levels to statistics, cells, profiles, angles."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = nn.Buffer(_tensor(_cell_kernels()))
        self.waves = nn.Buffer(_tensor(_profile_waves()))
        self.near, self.wide = (nn.Buffer(_tensor(_box_filter(side, 1))) for side in (3, 7))
        self.windows = nn.Buffer(_tensor(_box_filter(9, 4)[1:-1, 1:]))
        self.rays = nn.Buffer(torch.tensor(_rays()))

    def forward(self, image: Tensor) -> Tensor:
        if image.shape[-1] != SIDE:
            image = nn.functional.interpolate(image, (SIDE, SIDE), mode="bilinear")
        grey = image.mean(1)
        smooth = self.near @ grey @ self.near.T
        light, dark = self._lines(grey - smooth)
        parts = [
            *(lines.topk(STRONGEST_LINES).values for lines in (light, dark)),
            self._texture(grey, smooth),
            self._cells(image),
            self._profiles(grey),
            # The few directions in which a line stands out, wherever in the image it lies.
            _direction(torch.maximum(light, dark).sub(light.mean(1, keepdim=True) + 6).relu() / 8),
        ]
        return torch.cat([part.flatten(1) for part in parts], 1)

    def _cells(self, image: Tensor) -> Tensor:
        """The direction of a fixed projection of each 8 x 8 cell."""
        projected = nn.functional.conv2d(image - 128, self.kernels, stride=_CELL)
        return _direction(projected.flatten(2).transpose(1, 2))

    def _profiles(self, grey: Tensor) -> Tensor:
        """The mean slope of each column and each row, clipped so that lettering counts little."""
        across = torch.tanh(grey[:, :, 1:] - grey[:, :, :-1]).mean(1)
        down = torch.tanh(grey[:, 1:] - grey[:, :-1]).mean(2)
        return _direction(torch.stack([across, down], 1) @ self.waves)

    def _lines(self, detail: Tensor) -> tuple[Tensor, Tensor]:
        """For each angle, the strongest light and dark hairline three segments long."""
        by_pixel = nn.functional.pad(torch.tanh(detail / 3).flatten(1), (0, 1)).T
        sums = nn.functional.embedding(self.rays[0], by_pixel)  # [angle, offset, segment, batch]
        for step in self.rays[1:]:
            sums = sums + nn.functional.embedding(step, by_pixel)
        sums = sums[:, :, 2:] + sums[:, :, 1:-1] + sums[:, :, :-2]
        ridges = (sums[:, 1:-1] - (sums[:, 2:] + sums[:, :-2]) / 2).flatten(1, 2)
        return ridges.amax(1).T, -ridges.amin(1).T

    def _texture(self, grey: Tensor, smooth: Tensor) -> Tensor:
        """How rough the surface is, by direction and scale, and how that varies over the image."""
        across, down = grey[:, :, 1:] - grey[:, :, :-1], grey[:, 1:] - grey[:, :-1]
        bands = (
            across[:, 1:],
            down[:, :, 1:],
            (grey - smooth)[:, 1:, 1:],
            (smooth - self.wide @ grey @ self.wide.T)[:, 1:, 1:],
            across[:, 1:] - across[:, :-1],
        )
        a, b, c, d, e = (
            (self.windows @ band.abs() @ self.windows.T + 0.1).log().flatten(1) for band in bands
        )
        energy = torch.stack([a, b, c, d, e, a - b, c - d, e - c], 1)
        mean = energy.mean(2, keepdim=True)
        low, high = (mean - energy).relu(), (energy - mean).relu()
        figures = (
            *(mean[:, :, 0], energy.amin(2), energy.amax(2), high.mean(2)),
            *(side.square().mean(2).add(1e-4).sqrt() for side in (low, high)),
            energy.unflatten(2, (14, 14))[:, :, 3:11, 3:11].mean((2, 3)),
        )
        return torch.cat(figures, 1)


def _direction(vectors: Tensor) -> Tensor:
    """v / sqrt(|v|^2 + 1): nearly a unit vector, but short where the signal is weak."""
    return vectors / (vectors.square().sum(-1, keepdim=True) + 1).sqrt()


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32)


def _box_filter(side: int, stride: int) -> np.ndarray:
    """A matrix of local means. ONNX Runtime multiplies far faster than it pools one channel."""
    inside = np.abs(np.arange(0, SIDE, stride)[:, None] - np.arange(SIDE)) <= side // 2
    means: np.ndarray = inside / inside.sum(1, keepdims=True)
    return means


def _cell_kernels() -> np.ndarray:
    """Orthonormal random mixtures of a cell's oblique DCT waves.

    Photos have amplitude near 1/f, so a wave is weighted by its frequency f. Waves that are
    constant along a row or a column get 0: honest chips share their edges and lines of text.
    """
    count = SKETCHES["cells"][1]
    waves = dct(np.eye(_CELL), norm="ortho", axis=0)
    down, across = np.indices((_CELL, _CELL))
    weight = np.hypot(down, across) * (down * across > 0)
    # The legacy generator, because its stream never changes.
    mixtures = np.random.RandomState(0).randn(count, 3, _CELL, _CELL) * weight
    kernels = np.einsum("kcuv,uy,vx->kcyx", mixtures, waves, waves).reshape(count, -1)
    left, _, right = np.linalg.svd(kernels, full_matrices=False)
    orthonormal: np.ndarray = (left @ right).reshape(count, 3, _CELL, _CELL)
    return orthonormal


def _profile_waves() -> np.ndarray:
    """DCT waves as columns, under a window that mutes the pins."""
    waves = dct(np.eye(SIDE - 1), norm="ortho", axis=0)[_SLOWEST_WAVE:][: SKETCHES["profiles"][1]]
    windowed: np.ndarray = (waves * np.hanning(SIDE + 1)[1:-1] ** 0.5).T
    return windowed


def _rays() -> np.ndarray:
    """The pixel at [step, angle, offset, segment], or one past the last where that is outside.

    Angles within 11 degrees of the axes are left out: there lie honest edges, pins and text, even
    on a bench that is a little askew.
    """
    degrees = (np.arange(48) + 0.5) * 3.75
    turn = np.radians(degrees[np.abs(degrees % 90 - 45) < 34])[:, None, None]
    offset, along = np.arange(-27.5, 28)[:, None], np.arange(-29.5, 30)
    x = np.rint(31.5 + along * np.cos(turn) - offset * np.sin(turn))
    y = np.rint(31.5 + along * np.sin(turn) + offset * np.cos(turn))
    inside = (np.minimum(x, y) >= 0) & (np.maximum(x, y) < SIDE)
    pixels = np.where(inside, y * SIDE + x, SIDE * SIDE).astype(np.int64)
    return np.ascontiguousarray(np.moveaxis(pixels.reshape(*pixels.shape[:2], -1, _SEGMENT), -1, 0))
