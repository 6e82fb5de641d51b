"""Muon (Jordan et al., 2024): a filter bank moves along its momentum with all singular values
set to about one.

torch's own takes no convolutions, and works in bfloat16, which most CPUs emulate slowly.
"""

import torch
from torch import Tensor, nn

_MOMENTUM = 0.7
PACE = 0.5
"""The root mean square of a step, over the rate."""
_ITERATIONS = 4
_A, _B, _C = 3.4445, -4.775, 2.0315


class Muon:
    def __init__(self, network: nn.Module, rate: float) -> None:
        """It moves the convolutions that are not frozen, and nothing else."""
        filters = (one for one in network.parameters() if one.requires_grad and one.ndim == 4)
        self._momenta = {weight: torch.zeros_like(weight) for weight in filters}
        self.rate = rate

    @torch.no_grad()
    def step(self) -> None:
        for weight, momentum in self._momenta.items():
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            matrix = momentum.permute(0, 2, 3, 1).flatten(1)
            step = orthogonalise(matrix).view(weight.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
            weight.sub_(step, alpha=self.rate * PACE * max(matrix.shape) ** 0.5)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz: X <- (a + b R + c R R) X with R = X X', from X of unit norm.

    It runs on R alone, and touches the wide X only twice.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-20)
    gram = matrix @ matrix.T
    product = identity = torch.eye(len(gram), device=gram.device)
    for iteration in range(_ITERATIONS):
        factor = torch.addmm(_A * identity + _B * gram, gram, gram, alpha=_C)
        product = factor @ product if iteration else factor
        if iteration < _ITERATIONS - 1:
            gram = factor @ gram @ factor
    return product @ matrix
