"""The classifier as the ONNX file of a release.

The graph is written out here, because torch's exporter takes ten seconds over this one fixed
network. Its result is checked against torch's.
"""

import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from fededauth_models.classifier import Classifier
from fededauth_models.images import Pixels
from fededauth_models.runtime import TOLERANCE, OnnxModel, probe_images
from fededauth_models.vetting import parse
from fededauth_protocol.errors import FedEDAuthError
from fededauth_protocol.tensors import Array

FEATURES = 64 + 64 + 128 + 29
"""The logarithm of each channel's mean after the stem, layer1 and layer2; and `_exposure`."""
_RANGE_IMAGES = 32


class _Graph:
    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._prefix = prefix

    def add(self, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Returns the name of the result. Numbers among the inputs become constants."""
        name, names = f"{self._prefix}{operator}{len(self.nodes)}", []
        for position, one in enumerate(inputs):
            if not isinstance(one, str):
                array = one.detach().numpy() if isinstance(one, torch.Tensor) else np.asarray(one)
                array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
                one = f"{name}.{position}"
                self.constants.append(numpy_helper.from_array(array, one))
            names.append(one)
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def convolve(self, source: str, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> str:
        fused = fuse_conv_bn_eval(convolution, norm)
        assert fused.bias is not None
        geometry = {"strides": fused.stride, "pads": 2 * fused.padding}
        return self.add("Conv", source, fused.weight, fused.bias, **geometry)


def backbone(network: Classifier, examples: Pixels) -> bytes:
    """From pixels to the `FEATURES`, the logit, and the cells of a heat map.

    Past the stem it is int8, with fixed ranges from the examples and 7-bit weights: so a result
    depends neither on the batch, nor on whether the CPU's sums saturate. In the stem, rounding
    would wipe out faint marks.
    """
    size = examples.shape[1]
    (model, layers), probe = (
        _float_model(network.eval(), examples[:_RANGE_IMAGES]),
        probe_images(size),
    )
    expected = network.logits(probe)
    logits = OnnxModel(model.SerializeToString(), size)(probe)[:, FEATURES]
    if not np.abs(logits - expected).max() <= TOLERANCE * (1 + np.abs(expected).max()):
        raise FedEDAuthError("The ONNX graph differs from torch, so is not used.")

    class Examples(quantization.CalibrationDataReader):  # type: ignore[misc]
        batches = iter(np.array_split(examples[:_RANGE_IMAGES], 4))

        def get_next(self) -> dict[str, Pixels] | None:
            return next(({"pixels": batch} for batch in self.batches), None)

    helper.set_model_props(model, {"onnx.quant.pre_process": "onnxruntime.quant"})
    with tempfile.TemporaryDirectory() as folder:
        logging.getLogger().addFilter(quiet := logging.Filter("fededauth"))  # It logs to the root.
        quantization.quantize_static(
            model,
            file := Path(folder) / "model.onnx",
            Examples(),
            op_types_to_quantize=["Conv", "Add", "Relu"],
            nodes_to_quantize=layers,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
        )
        logging.getLogger().removeFilter(quiet)
        return file.read_bytes()


def with_gate(model: bytes, weight: Array, bias: Array, mean: Array, spread: Array) -> bytes:
    """A `backbone`, with the log-odds of each flaw in place of its features.

    They are features @ weight + bias. The last is at least 10 (d - 1), for the distance
    d = |(features - mean) / spread|: a linear rule says nothing about points far from its data.
    """
    whole, graph = parse(model), _Graph("gate.")
    add, (output,) = graph.add, whole.graph.output
    features = add("Slice", output.name, [0], [FEATURES], [1])
    rest = add("Slice", output.name, [FEATURES], [1 << 20], [1])
    distance = add("ReduceL2", add("Div", add("Sub", features, mean), spread), [1])
    is_last = np.arange(len(bias)) == len(bias) - 1
    least = add("Gemm", distance, 10.0 * is_last[None], np.where(is_last, -10, -1e6))
    add("Concat", add("Max", add("Gemm", features, weight, bias), least), rest, axis=1)
    output.CopyFrom(_output(graph, "evidence"))
    whole.graph.node.extend(graph.nodes)
    whole.graph.initializer.extend(graph.constants)
    data: bytes = whole.SerializeToString()
    return data


def _float_model(network: Classifier, examples: Pixels) -> tuple[onnx.ModelProto, list[str]]:
    """Also the names of the nodes that may be int8."""
    graph = _Graph()
    part: Any = network.get_submodule("resnet").get_submodule
    add, size = graph.add, examples.shape[1]
    pixels = add("Transpose", add("Cast", "pixels", to=onnx.TensorProto.FLOAT), perm=(0, 3, 1, 2))
    maps = add("Div", add("Sub", pixels, network.mean), network.std)
    maps = add("Resize", maps, "", "", [network.input_size] * 2, mode="linear", axes=(2, 3))
    maps = add("Relu", graph.convolve(maps, part("conv1"), part("bn1")))
    stages = [maps := add("MaxPool", maps, kernel_shape=(3, 3), strides=(2, 2), pads=(1,) * 4)]
    stem = len(graph.nodes)
    for layer in range(1, 5):
        for block in part(f"layer{layer}").children():
            inner = add("Relu", graph.convolve(maps, block.conv1, block.bn1))
            inner = graph.convolve(inner, block.conv2, block.bn2)
            around = graph.convolve(maps, *block.downsample) if block.downsample else maps
            maps = add("Relu", add("Add", inner, around))
        stages.append(maps)
    layers = [node.name for node in graph.nodes[stem:]]
    means = add("Concat", *(add("GlobalAveragePool", stage) for stage in stages[:3]), axis=1)
    features = add("Log", add("Add", add("Flatten", means), 0.01))
    weight, bias = part("fc").weight.diff(dim=0), part("fc").bias.diff()
    logit = add("Gemm", add("Flatten", add("GlobalAveragePool", maps)), weight.T, bias)
    heat = add("Flatten", add("Conv", stages[3], *_heat_weights(network, examples)))
    add("Concat", features, _exposure(graph, pixels, size), logit, heat, axis=1)
    source = helper.make_tensor_value_info(
        "pixels", onnx.TensorProto.UINT8, ["batch", size, size, 3]
    )
    result = _output(graph, "features")
    whole = helper.make_graph(graph.nodes, "detector", [source], [result], graph.constants)
    return helper.make_model_gen_version(whole, opset_imports=[helper.make_opsetid("", 18)]), layers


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


def _exposure(graph: _Graph, pixels: str, size: int) -> str:
    """How sharp the image is, and how much of it is burnt out.

    Sharpness is the logarithm of a second difference's mean size, and of its 4-norm, over 1, 2 and
    4 steps, each in its weakest and its strongest of four directions; with their differences.
    """
    add, kernels = graph.add, np.zeros((3, 4, 9, 9))
    for scale, step in enumerate((1, 2, 4)):
        for direction, way in enumerate(np.array([(0, 1), (1, 0), (1, 1), (1, -1)])):
            kernels[scale, direction, *(4 + np.outer(way, [-step, 0, step]))] = 1, -2, 1
    grey, spacing = add("ReduceMean", pixels, [1]), [max(1, round(size / 64))] * 2
    bends = add("Abs", add("Conv", grey, kernels.reshape(12, 1, 9, 9), dilations=spacing))
    squares = add("Mul", bends, bends)
    peaks = add("Sqrt", add("Sqrt", add("GlobalAveragePool", add("Mul", squares, squares))))
    sizes = add("Concat", add("GlobalAveragePool", bends), peaks, axis=1)
    sizes = add("Reshape", add("Log", add("Add", sizes, 0.05)), [0, 6, 4])
    extremes = add("Concat", add("ReduceMin", sizes, [2]), add("ReduceMax", sizes, [2]), axis=2)
    own = np.eye(12).reshape(2, 3, 2, 12)
    rows = [own, np.diff(own, axis=1), np.diff(own, axis=2)]
    mixing = np.concatenate([row.reshape(-1, 12) for row in rows]).T
    white = add("Greater", add("ReduceMin", pixels, [1]), np.reshape([200.0, 235, 250], (3, 1, 1)))
    burnt = add("GlobalAveragePool", add("Cast", white, to=onnx.TensorProto.FLOAT))
    sharpness = add("MatMul", add("Flatten", extremes), mixing)
    return add("Concat", sharpness, add("Flatten", add("Sqrt", burnt)), axis=1)


def _output(graph: _Graph, name: str) -> onnx.ValueInfoProto:
    graph.nodes[-1].output[0] = name
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", None])
