"""The trained classifier as ONNX: from pixels to the logit, and the cells of a heat map."""

from typing import Any

import numpy as np
import onnx
import torch

from fededauth_models.classifier import Classifier
from fededauth_models.graph import Graph
from fededauth_models.images import Pixels
from fededauth_models.runtime import TOLERANCE, OnnxModel, probe_images
from fededauth_protocol.errors import FedEDAuthError


def scorer_model(network: Classifier, examples: Pixels) -> onnx.ModelProto:
    """It is checked against torch before it is rounded to int8."""
    graph = Graph("scorer", examples.shape[1])
    head: Any = network.eval().get_submodule("resnet.fc")
    add, stages = graph.add, graph.stages(network, graph.pixels(), network.input_size, 4)
    means = add("Flatten", add("GlobalAveragePool", stages[4]))
    logit = add("Gemm", means, head.weight.diff(dim=0).T, head.bias.diff())
    heat = add("Flatten", add("Conv", stages[3], *_heat_weights(network, examples)))
    add("Concat", logit, heat, axis=1)
    probe = probe_images(graph.size)
    logits = OnnxModel(graph.model().SerializeToString(), graph.size)(probe)[:, 0]
    expected = network.logits(probe)
    if not np.abs(logits - expected).max() <= TOLERANCE * (1 + np.abs(expected).max()):
        raise FedEDAuthError("The ONNX graph differs from torch, so is not used.")
    return graph.int8_model(examples)


def _heat_weights(network: Classifier, examples: Pixels) -> tuple[torch.Tensor, torch.Tensor]:
    """Grad-CAM on layer3, with the gradient's mean over the examples: labs cannot take gradients.

    Each cell of layer4 sees the whole image, so its own map is one blob in the middle.
    """
    seen: list[torch.Tensor] = []
    layer = network.get_submodule("resnet.layer3")
    with layer.register_forward_hook(lambda _, __, maps: seen.append(maps)):
        logits = network(torch.tensor(examples))
    weight = torch.autograd.grad(logits.sum(), seen)[0].mean((0, 2, 3))
    return weight.view(1, -1, 1, 1), -(weight @ seen[0].mean((0, 2, 3)))[None]
