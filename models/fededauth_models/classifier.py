"""The detector: ResNet-18 with its preprocessing, and its weights as plain arrays."""

from pathlib import Path

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from fededauth_models.deltas import narrow
from fededauth_models.export import export_onnx
from fededauth_models.images import Pixels
from fededauth_models.pretrained import load_pretrained
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.tensors import Tensors, require_layout


class Classifier(nn.Module):
    """Takes uint8 [batch, size, size, 3] and gives a logit for each class."""

    def __init__(self, weights: Tensors) -> None:
        super().__init__()
        self.resnet = timm.create_model("resnet18", num_classes=2)
        self.mean = nn.Buffer(255 * torch.tensor(IMAGENET_DEFAULT_MEAN).view(1, 3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(IMAGENET_DEFAULT_STD).view(1, 3, 1, 1))
        self.to(memory_format=torch.channels_last)
        self.tensors = _float_tensors(self.resnet)
        try:
            require_layout(
                {name: tensor.astype(np.float32) for name, tensor in weights.items()},
                {name: (tuple(t.shape), np.dtype(np.float32)) for name, t in self.tensors.items()},
            )
        except PeerError as error:
            raise PeerError(f"not a ResNet-18: {error}") from None
        self.load(weights)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.resnet((pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std)
        return logits

    def move(self, device: torch.device) -> None:
        self.to(device)
        self.tensors = _float_tensors(self.resnet)  # Moving replaces the buffers.

    @torch.no_grad()
    def load(self, weights: Tensors) -> None:
        for name, tensor in weights.items():
            self.tensors[name].copy_(torch.from_numpy(tensor))

    @torch.no_grad()
    def scores(self, pixels: Pixels) -> NDArray[np.float32]:
        """The probability that each image is of a counterfeit."""
        batches = torch.tensor(pixels).split(64)
        return torch.cat([self(batch).softmax(1)[:, 1] for batch in batches]).numpy()

    def to_onnx(self, image_size: int) -> bytes:
        return export_onnx(nn.Sequential(self, nn.Softmax(1)), image_size, "probabilities")


def starting_weights(name: str, folder: Path | None) -> tuple[Tensors, Tensors]:
    """Pretrained weights with a blank head, as (frozen, trained).

    The stem and the convolutions of layer4 are frozen: that leaves a quarter of the weights to
    send each round, at no cost in accuracy. They are rounded as they will be for the sites.
    """
    if name.removeprefix("timm/").partition(".")[0] != "resnet18":
        raise InputError(f"The classifier must be a resnet18 of timm, not {name!r}.")
    tensors = _float_tensors(load_pretrained(name, folder, num_classes=2))
    frozen, trained = {}, {}
    for key, tensor in sorted(tensors.items()):
        array = tensor.detach().numpy()
        in_stem = key in ("conv1.weight", "bn1.weight", "bn1.bias")
        if in_stem or (key.startswith("layer4") and array.ndim == 4):
            frozen[key] = array
        else:
            trained[key] = np.zeros_like(array) if key.startswith("fc.") else array
    return narrow(frozen), trained


def _float_tensors(model: nn.Module) -> dict[str, Tensor]:
    """BatchNorm's integer counters play no part in its output, so they never travel."""
    tensors = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
