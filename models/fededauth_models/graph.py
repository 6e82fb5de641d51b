"""Write an ONNX graph round a ResNet-18, node by node.

torch's exporter takes ten seconds over this one fixed network.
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

_INPUT = "pixels"


class Graph:
    """From uint8 [batch, size, size, 3] to its last node, which is float32 [batch, width].

    Graphs with different names share only their input, so one model can hold several.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self.size = name, size
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._roundable: list[str] = []

    def add(self, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Returns the name of the result. Numbers among the inputs become constants."""
        name, names = f"{self._name}.{operator}{len(self._nodes)}", []
        for position, one in enumerate(inputs):
            if not isinstance(one, str):
                array = one.detach().numpy() if isinstance(one, torch.Tensor) else np.asarray(one)
                array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
                one = f"{name}.{position}"
                self._constants.append(numpy_helper.from_array(array, one))
            names.append(one)
        self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def include(self, model: onnx.ModelProto) -> str:
        """Another graph's model. Returns the name of its output."""
        self._nodes += model.graph.node
        self._constants += model.graph.initializer
        return str(model.graph.output[0].name)

    def pixels(self) -> str:
        """The input as float32 [batch, 3, size, size]."""
        numbers = self.add("Cast", _INPUT, to=onnx.TensorProto.FLOAT)
        return self.add("Transpose", numbers, perm=(0, 3, 1, 2))

    def stages(self, network: Classifier, pixels: str, side: int, layers: int) -> list[str]:
        """The maps after the stem and after each of the first `layers`, at an input of `side`."""
        part: Any = network.get_submodule("resnet").get_submodule
        add = self.add
        maps = add("Div", add("Sub", pixels, network.mean), network.std)
        maps = add("Resize", maps, "", "", [side] * 2, mode="linear", axes=(2, 3))
        maps = add("Relu", self._convolve(maps, part("conv1"), part("bn1")))
        stages = [maps := add("MaxPool", maps, kernel_shape=(3, 3), strides=(2, 2), pads=(1,) * 4)]
        stem = len(self._nodes)
        for layer in range(1, layers + 1):
            for block in part(f"layer{layer}").children():
                inner = add("Relu", self._convolve(maps, block.conv1, block.bn1))
                inner = self._convolve(inner, block.conv2, block.bn2)
                around = self._convolve(maps, *block.downsample) if block.downsample else maps
                maps = add("Relu", add("Add", inner, around))
            stages.append(maps)
        self._roundable += [node.name for node in self._nodes[stem:]]
        return stages

    def model(self) -> onnx.ModelProto:
        """Its output has the graph's name."""
        self._nodes[-1].output[0] = self._name
        shape = ("batch", self.size, self.size, 3)
        source = helper.make_tensor_value_info(_INPUT, onnx.TensorProto.UINT8, shape)
        result = helper.make_tensor_value_info(self._name, onnx.TensorProto.FLOAT, ["batch", None])
        whole = helper.make_graph(self._nodes, self._name, [source], [result], self._constants)
        return helper.make_model_gen_version(whole, opset_imports=[helper.make_opsetid("", 18)])

    def int8_model(self, examples: Pixels) -> onnx.ModelProto:
        """Int8 past the stem, where rounding would wipe out faint marks.

        Ranges are fixed by the examples, and weights have 7 bits: so a result depends neither on
        the batch, nor on whether the CPU's sums saturate.
        """

        class Examples(quantization.CalibrationDataReader):  # type: ignore[misc]
            batches = iter(np.array_split(examples, 4))

            def get_next(self) -> dict[str, Pixels] | None:
                return next(({_INPUT: batch} for batch in self.batches), None)

        model, root = self.model(), logging.getLogger()
        helper.set_model_props(model, {"onnx.quant.pre_process": "onnxruntime.quant"})
        with tempfile.TemporaryDirectory() as folder:
            root.addFilter(quiet := logging.Filter("fededauth"))  # It logs to the root.
            quantization.quantize_static(
                model,
                file := Path(folder) / "model.onnx",
                Examples(),
                op_types_to_quantize=["Conv", "Add", "Relu"],
                nodes_to_quantize=self._roundable,
                activation_type=quantization.QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,
            )
            root.removeFilter(quiet)
            return onnx.load(file)

    def _convolve(self, source: str, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> str:
        fused = fuse_conv_bn_eval(convolution, norm)
        assert fused.bias is not None
        geometry = {"strides": fused.stride, "pads": 2 * fused.padding}
        return self.add("Conv", source, fused.weight, fused.bias, **geometry)
