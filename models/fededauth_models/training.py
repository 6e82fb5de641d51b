"""A site's part of a round."""

import numpy as np
import torch
from torch import Tensor, nn

from fededauth_models.classifier import Classifier
from fededauth_models.folders import Labels
from fededauth_models.images import Pixels
from fededauth_protocol.errors import InputError
from fededauth_protocol.messages import Recipe
from fededauth_protocol.tensors import Layout, Tensors, layout_of, require_layout


class Trainer:
    """Keeps the network and its frozen weights from round to round. It keeps no site's data."""

    def __init__(self, frozen: Tensors, model: Tensors, threads: int = 0) -> None:
        if threads:
            torch.set_num_threads(threads)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.bfloat16 = _has_bfloat16(self.device)
        self._layout: Layout = layout_of(model)
        self._network = network = Classifier(frozen | model)
        for name in frozen:
            network.tensors[name].requires_grad_(False)
        if self.device.type == "cpu":
            for block in network.get_submodule("resnet.layer4").children():
                for name, layer in block.named_children():
                    if isinstance(layer, nn.Conv2d) and _FrozenConvolution.suits(layer):
                        setattr(block, name, _FrozenConvolution(layer))
        else:
            network.move(self.device)

    def train(self, model: Tensors, pixels: Pixels, labels: Labels, recipe: Recipe) -> Tensors:
        """Returns the trained weights less `model`."""
        require_layout(model, self._layout)
        if len(labels) < 2:
            raise InputError("training needs at least 2 images")
        network = self._network
        network.load(model)
        start = {name: network.tensors[name].detach().clone() for name in model}
        network.train()
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        optimiser = torch.optim.AdamW(trained, recipe.learning_rate, fused=True)
        random = np.random.default_rng(recipe.seed)
        for _ in range(recipe.epochs):
            chosen = random.permutation(len(labels))[: recipe.max_images]
            # Even batches: BatchNorm cannot take a last batch of one.
            steps = max(1, min(round(len(chosen) / recipe.batch_size), len(chosen) // 2))
            for batch in np.array_split(chosen, steps):
                images = torch.from_numpy(augment(pixels[batch], random)).to(self.device)
                targets = torch.from_numpy(labels[batch]).to(self.device, torch.long)
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
                    loss = nn.functional.cross_entropy(network(images), targets)
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()
        return {
            name: (network.tensors[name].detach() - before).contiguous().cpu().numpy()
            for name, before in start.items()
        }


def augment(pixels: Pixels, random: np.random.Generator) -> Pixels:
    """Turn and mirror each image at random: a mark has no upright."""
    turned = [np.rot90(image, int(random.integers(4))) for image in pixels]
    return np.stack([image[::-1] if random.integers(2) else image for image in turned])


def _has_bfloat16(device: torch.device) -> bool:
    """Only in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


class _FrozenConvolution(nn.Module):
    """A 3x3 convolution that, on a 2x2 map, runs as one matrix product.

    There five of its nine taps fall on padding, and torch would also repack the weights in every
    call. At 64 px that is a fifth of a training step.
    """

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution
        self.matrix = torch.cat(
            [
                convolution.weight[:, :, 1 - y : 3 - y, 1 - x : 3 - x]
                .permute(0, 2, 3, 1)
                .flatten(1)
                for y in (0, 1)
                for x in (0, 1)
            ]
        )

    @staticmethod
    def suits(convolution: nn.Conv2d) -> bool:
        return convolution.stride == (1, 1) and not convolution.weight.requires_grad

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[2:] != (2, 2):
            return self.convolution.forward(maps)
        product = nn.functional.linear(maps.permute(0, 2, 3, 1).flatten(1), self.matrix)
        return product.view(len(maps), 2, 2, -1).permute(0, 3, 1, 2)
