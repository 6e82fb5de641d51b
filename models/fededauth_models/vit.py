"""An encoder made from a pretrained timm model, with its preprocessing inside."""

from pathlib import Path
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from fededauth_models.export import export_onnx
from fededauth_models.pretrained import load_pretrained
from fededauth_models.sketch import Sketch
from fededauth_protocol.errors import InputError

_CONTRAST = 40.0  # Grey levels that become 1. Chip photos are flatter than the usual 57.
_HIDDEN_UNITS = 640


class TimmEncoder(nn.Module):
    """Takes uint8 [batch, size, size, 3], and gives the columns that `embedding.py` lists.

    A ViT is cut inside block number `blocks`, and its patch tokens and the first hidden units of
    that block's MLP are pooled: early blocks see texture as well as the last, at a fraction of
    the cost. With `blocks` 0 any timm model gives its own final embedding, as in the paper.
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
        self.sketch = Sketch()
        if blocks:
            depth = sum(isinstance(block, Block) for block in getattr(self.model, "blocks", ()))
            if blocks > depth:
                raise InputError(
                    f"{name} has {depth} ViT blocks, so cannot be cut after {blocks}. "
                    "Set blocks = 0 to use its final embedding."
                )
            self.last = self.model.blocks[blocks - 1]
            self.model.blocks, self.model.norm = self.model.blocks[: blocks - 1], nn.Identity()
            whole = self.last.mlp.fc1
            self.hidden = nn.Linear(whole.in_features, min(_HIDDEN_UNITS, whole.out_features))
            self.hidden.load_state_dict(
                {key: tensor[:_HIDDEN_UNITS] for key, tensor in whole.state_dict().items()}
            )

    def forward(self, pixels: Tensor) -> Tensor:
        image = pixels.permute(0, 3, 1, 2).to(self.sketch.waves.dtype)
        # With the mean colour left in, an inverter recovers more than a 4 x 4 thumbnail holds.
        centred = (image - image.mean((2, 3), keepdim=True)) / _CONTRAST
        if self.image_size != self.input_size:
            centred = nn.functional.interpolate(centred, (self.input_size,) * 2, mode="bilinear")
        features = self._pooled(centred) if self.blocks else self.model(centred)
        return torch.cat([features, self.sketch(image)], 1)

    def _pooled(self, centred: Tensor) -> Tensor:
        tokens, last = self.model.forward_features(centred), self.last
        tokens = tokens + last.ls1(last.attn(last.norm1(tokens)))
        patches = tokens[:, self.model.num_prefix_tokens :]
        hidden = self.hidden(last.norm2(patches))
        return torch.cat([patches.mean(1), nn.functional.gelu(hidden).mean(1), hidden.amax(1)], 1)

    def to_onnx(self) -> bytes:
        return export_onnx(self, self.image_size, "embeddings")
