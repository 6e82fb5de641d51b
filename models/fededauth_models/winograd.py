"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), for training on a CPU.

A 6x6 tile d and a filter g give 4x4 outputs as A [(G g G') * (B d B')] A', with a quarter of the
multiplications. torch has no such kernel on a CPU; as matrix products it is about twice as fast.
"""

from typing import Any

import torch
from torch import Tensor, nn

_NARROWEST = 128
"""With fewer channels, moving the tiles about costs what the products save."""

_B = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_G_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_A = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
_TILES, _FILTERS, _OUTPUTS = (
    torch.kron(torch.tensor(rows), torch.tensor(rows)) / scale**2
    for rows, scale in ((_B, 1), (_G_TIMES_24, 24), (_A, 1))
)


def accelerate(network: nn.Module) -> None:
    """Afterwards the frozen filters must not change: they are transformed once."""
    for module in list(network.modules()):
        for name, layer in module.named_children():
            if (
                isinstance(layer, nn.Conv2d)
                and (layer.kernel_size, layer.stride) == ((3, 3), (1, 1))
                and layer.in_channels >= _NARROWEST
            ):
                setattr(module, name, Winograd(layer))


class Winograd(nn.Module):
    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution
        self._frozen = None if convolution.weight.requires_grad else self._filters()

    def forward(self, maps: Tensor) -> Tensor:
        count, channels, side, _ = maps.shape
        if side % 4:
            return self.convolution.forward(maps)
        tiles: Tensor = _TILES @ _Tiles.apply(maps.permute(0, 2, 3, 1))
        filters = self._filters() if self._frozen is None else self._frozen
        products = tiles.view(36, -1, channels) @ filters
        outputs = (_OUTPUTS @ products.view(36, -1)).view(4, 4, count, side // 4, side // 4, -1)
        return outputs.permute(2, 3, 0, 4, 1, 5).reshape(count, side, side, -1).permute(0, 3, 1, 2)

    def _filters(self) -> Tensor:
        """[36, in, out]."""
        weight = self.convolution.weight
        taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
        return (_FILTERS @ taps).view(36, *weight.shape[:2]).mT


class _Tiles(torch.autograd.Function):
    """[n, side, side, c] to overlapping tiles, [36, rest]. `unfold`'s own backward is slow."""

    @staticmethod
    def forward(context: Any, maps: Tensor) -> Tensor:
        context.shape = maps.shape
        tiles = nn.functional.pad(maps, (0, 0, 1, 1, 1, 1)).unfold(1, 6, 4).unfold(2, 6, 4)
        return tiles.permute(4, 5, 0, 1, 2, 3).reshape(36, -1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        count, side, _, channels = context.shape
        across = side // 4
        tiles = gradients[0].view(6, 6, count, across, across, channels).permute(2, 3, 0, 4, 1, 5)
        padded = tiles.new_zeros(count, across + 1, 4, across + 1, 4, channels)
        padded[:, :-1, :, :-1] = tiles[:, :, :4, :, :4]
        padded[:, 1:, :2, :-1] += tiles[:, :, 4:, :, :4]
        padded[:, :-1, :, 1:, :2] += tiles[:, :, :4, :, 4:]
        padded[:, 1:, :2, 1:, :2] += tiles[:, :, 4:, :, 4:]
        return padded.view(count, side + 4, side + 4, channels)[:, 1:-3, 1:-3]
