"""Strip from a model whatever the validation images do not use, with no search for a trigger.

Each trained convolution is fitted again, by ridge regression from its pretrained weights, to give
the outputs that it gave on clean images. A backdoor lies idle on those, so little of it is left.
So is some of what the sites taught about other chips, which is why this is not done to every model.
"""

import numpy as np
import torch
from torch import Tensor, nn

from fededauth_coordinator.validation import first_of_each_class
from fededauth_models.classifier import Classifier
from fededauth_models.folders import ImageSet
from fededauth_models.training import augment
from fededauth_protocol.tensors import Tensors

RIDGE = 15.0
"""Over the mean eigenvalue of a layer's inputs."""
FEWEST_IMAGES, MOST_IMAGES = 50, 128
"""Of each class."""
_BATCH = 32
_POSITIONS = 2048
"""Drawn from a batch's feature maps."""


def refit(
    watched: ImageSet,
    frozen: Tensors,
    start: Tensors,
    weights: Tensors,
    random: np.random.Generator,
) -> Tensors:
    """`start` is the model of round 0."""
    teacher, student = Classifier(frozen | weights), Classifier(frozen | weights)
    pixels = torch.from_numpy(augment(first_of_each_class(watched, 2 * MOST_IMAGES).pixels, random))
    names = [name.removesuffix(".weight") for name, tensor in weights.items() if tensor.ndim == 4]
    importance = _importance(teacher, names, pixels[: len(pixels) // 2])

    def fit(block: str, path: tuple[str, str], ours: Tensor, theirs: Tensor) -> list[Tensor]:
        """Both networks' outputs of a convolution and its BatchNorm, once ours is fitted."""
        name = f"{block}.{path[0]}"
        (convolution, norm), (old, old_norm) = (
            [network.resnet.get_submodule(f"{block}.{part}") for part in path]
            for network in (student, teacher)
        )
        assert isinstance(convolution, nn.Conv2d)
        wanted = old(theirs)
        convolution.weight.copy_(torch.from_numpy(start[f"{name}.weight"]))
        _regress(convolution, ours, wanted, importance[name], random)
        return [norm(convolution(ours)), old_norm(wanted)]

    with torch.no_grad():
        inputs = 2 * [torch.cat([teacher.stem(batch) for batch in pixels.split(_BATCH)])]
        for block in sorted(name.removesuffix(".conv1") for name in names if "conv1" in name):
            hidden = fit(block, ("conv1", "bn1"), *inputs)
            branch = fit(block, ("conv2", "bn2"), *(one.relu() for one in hidden))
            if f"{block}.downsample.0" in names:
                inputs = fit(block, ("downsample.0", "downsample.1"), *inputs)
            inputs = [(one + other).relu() for one, other in zip(inputs, branch, strict=True)]
    return {name: student.tensors[name].detach().contiguous().numpy() for name in weights}


def _importance(network: Classifier, names: list[str], pixels: Tensor) -> dict[str, Tensor]:
    """For each convolution, G = sum g g', where g is the logit's gradient at one of its outputs."""
    outputs: list[tuple[str, Tensor]] = []
    hooks = [
        network.resnet.get_submodule(name).register_forward_hook(
            lambda _, __, output, name=name: outputs.append((name, output))
        )
        for name in names
    ]
    sums = dict.fromkeys(names, torch.zeros(()))
    for batch in pixels.split(_BATCH // 2):
        outputs.clear()
        gradients = torch.autograd.grad(network(batch).sum(), [output for _, output in outputs])
        for (name, _), gradient in zip(outputs, gradients, strict=True):
            rows = gradient.permute(0, 2, 3, 1).flatten(0, 2)
            sums[name] = sums[name] + rows.T @ rows
    for hook in hooks:
        hook.remove()
    return sums


def _regress(
    layer: nn.Conv2d,
    inputs: Tensor,
    wanted: Tensor,
    importance: Tensor,
    random: np.random.Generator,
) -> None:
    """Adds to the weights the D that minimises |G^1/2 (D X - R)|^2 + ridge |D|^2.

    X holds the input patches, and R what the outputs still lack. In the eigenvectors of X X' and
    of G, each entry of D is a regression of its own.
    """
    gram, cross = torch.zeros(()), torch.zeros(())
    for batch, target in zip(inputs.split(_BATCH), wanted.split(_BATCH), strict=True):
        patches = nn.functional.unfold(
            batch, layer.kernel_size, padding=layer.kernel_size[0] // 2, stride=layer.stride
        )
        x, y = (one.flatten(2).transpose(1, 2).flatten(0, 1) for one in (patches, target))
        rows = random.permutation(len(x))[:_POSITIONS]
        gram, cross = gram + x[rows].T @ x[rows], cross + y[rows].T @ x[rows]
    (variances, across), (weights, along) = map(torch.linalg.eigh, (gram, importance))
    ridge = RIDGE * variances.mean() * weights.mean() / weights.clamp_min(1e-20)
    lacking = along.T @ (cross - layer.weight.flatten(1) @ gram) @ across
    change = along @ (lacking / (variances.clamp_min(0) + ridge[:, None] + 1e-20)) @ across.T
    layer.weight += change.view(layer.weight.shape)
