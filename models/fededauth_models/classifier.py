"""The detector: ResNet-18 with its preprocessing, and its weights as plain arrays."""

from collections.abc import Collection

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from fededauth_models.deltas import is_statistic, narrow
from fededauth_models.images import Pixels
from fededauth_models.pretrained import load_pretrained
from fededauth_models.recipes import TrainingSettings
from fededauth_models.winograd import accelerate
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.messages import MAX_INPUT_SIZE
from fededauth_protocol.tensors import Tensors, require_layout

INPUT_SIZE = "input_size"
"""Among the frozen weights: the side to which images are enlarged for the network."""
_FROZEN = ("conv1.", "bn1.", "layer1.")
_CPU = torch.device("cpu")


class Classifier(nn.Module):
    """Takes uint8 [batch, size, size, 3] and gives the logit that each is a counterfeit."""

    def __init__(self, weights: Tensors) -> None:
        super().__init__()
        self.resnet = timm.create_model("resnet18", num_classes=2)
        self.mean = nn.Buffer(255 * torch.tensor(IMAGENET_DEFAULT_MEAN).view(1, 3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(IMAGENET_DEFAULT_STD).view(1, 3, 1, 1))
        self.to(memory_format=torch.channels_last)
        self.tensors = _float_tensors(self.resnet)
        shapes = {INPUT_SIZE: ()} | {name: tuple(t.shape) for name, t in self.tensors.items()}
        try:
            require_layout(
                {name: tensor.astype(np.float32) for name, tensor in weights.items()},
                {name: (shape, np.dtype(np.float32)) for name, shape in shapes.items()},
            )
        except PeerError as error:
            raise PeerError(f"not a ResNet-18: {error}") from None
        self.input_size = int(weights[INPUT_SIZE])
        if not 32 <= self.input_size <= MAX_INPUT_SIZE:
            raise PeerError(f"an input size of {self.input_size} is out of range")
        self.load({name: weights[name] for name in self.tensors})
        self._in_bfloat16 = False
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        images = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        images = nn.functional.interpolate(images, self.input_size, mode="bilinear")
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self._in_bfloat16):
            features = self.resnet.forward_features(images)
        logits: Tensor = self.resnet.forward_head(features.float())
        return logits[:, 1] - logits[:, 0]

    def prepare(self, frozen: Collection[str], device: torch.device = _CPU) -> None:
        """For speed, at a little precision. The `frozen` weights must not be loaded again."""
        self.to(device)
        self.tensors = _float_tensors(self.resnet)  # Moving replaces the buffers.
        for name in self.tensors.keys() & frozen:
            self.tensors[name].requires_grad_(False)
        self._in_bfloat16 = _has_bfloat16(device)
        if device.type == "cpu" and not self._in_bfloat16:
            accelerate(self)

    @torch.no_grad()
    def load(self, weights: Tensors) -> None:
        for name, tensor in weights.items():
            self.tensors[name].copy_(torch.from_numpy(tensor))

    @torch.no_grad()
    def logits(self, pixels: Pixels) -> NDArray[np.float32]:
        batches = torch.tensor(pixels).tensor_split(-(-len(pixels) // 32))
        return torch.cat([self(batch) for batch in batches]).numpy()

    def scores(self, pixels: Pixels) -> NDArray[np.float32]:
        """The probability that each image is of a counterfeit."""
        return torch.from_numpy(self.logits(pixels)).sigmoid().numpy()


def starting_weights(settings: TrainingSettings, image_size: int) -> tuple[Tensors, Tensors]:
    """Pretrained weights with a blank head, as (frozen, trained).

    Freezing the stem and layer1 saves a third of the arithmetic, and freezing layer4's
    convolutions three quarters of the bytes. They are rounded as they will be for the sites.
    """
    name = settings.model
    if name.removeprefix("timm/").partition(".")[0] != "resnet18":
        raise InputError(f"The classifier must be a resnet18 of timm, not {name!r}.")
    tensors = _float_tensors(load_pretrained(name, settings.weights, num_classes=2))
    frozen, trained = {INPUT_SIZE: np.array(settings.side(image_size), np.float32)}, {}
    for key, tensor in sorted(tensors.items()):
        array = tensor.detach().numpy()
        early = key.startswith(_FROZEN) and not is_statistic(key)
        if settings.freeze and (early or (key.startswith("layer4") and array.ndim == 4)):
            frozen[key] = array
        else:
            trained[key] = np.zeros_like(array) if key.startswith("fc.") else array
    return narrow(frozen), trained


def _float_tensors(model: nn.Module) -> dict[str, Tensor]:
    """BatchNorm's integer counters play no part in its output, so they never travel."""
    tensors = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}


def _has_bfloat16(device: torch.device) -> bool:
    """Only in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
