"""An encoder made from a pretrained timm model, with its preprocessing inside."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fededauth_models.export import export_onnx
from fededauth_models.pretrained import load_pretrained
from fededauth_protocol.errors import InputError


class TimmEncoder(nn.Module):
    """Takes uint8 [batch, size, size, 3].

    A ViT is cut after `blocks` blocks, and gives the mean of its patch tokens: early blocks see
    texture as well as the last, at a fraction of the cost. With `blocks` 0 any timm model gives
    its own final embedding, as in the paper.
    """

    def __init__(
        self, name: str, weights: Path | None, image_size: int, input_size: int, blocks: int
    ) -> None:
        super().__init__()
        try:
            self.model: Any = load_pretrained(name, weights, num_classes=0, img_size=input_size)
        except TypeError:  # A convolutional network takes any size, and has no such option.
            self.model = load_pretrained(name, weights, num_classes=0)
        self.image_size, self.input_size, self.blocks = image_size, input_size, blocks
        if blocks:
            depth = len(self.model.blocks) if hasattr(self.model, "num_prefix_tokens") else 0
            if blocks > depth:
                raise InputError(
                    f"{name} has {depth} ViT blocks, so cannot be cut after {blocks}. "
                    "Set blocks = 0 to use its final embedding."
                )
            self.model.prune_intermediate_layers([blocks - 1], prune_norm=True)
        settings = self.model.pretrained_cfg
        self.mean = nn.Buffer(255 * torch.tensor(settings["mean"]).view(1, 3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(settings["std"]).view(1, 3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        image = (pixels.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std
        if self.image_size != self.input_size:
            image = nn.functional.interpolate(image, (self.input_size,) * 2, mode="bilinear")
        if not self.blocks:
            embedding: Tensor = self.model(image)
            return embedding
        tokens: Tensor = self.model.forward_features(image)
        return tokens[:, self.model.num_prefix_tokens :].mean(1)

    def to_onnx(self) -> bytes:
        return export_onnx(self, self.image_size, "embeddings")
