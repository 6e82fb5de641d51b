"""Fit an ONNX encoder that was made elsewhere to the input that agents give. No torch."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fededauth_models.vetting import parse
from fededauth_protocol.errors import PeerError

Colour = tuple[float, float, float]

_STEPS: tuple[tuple[str, tuple[str, ...], dict[str, Any]], ...] = (
    ("Cast", (), {"to": onnx.TensorProto.FLOAT}),
    ("Transpose", (), {"perm": (0, 3, 1, 2)}),
    ("Resize", ("roi", "scales"), {"mode": "linear"}),
    ("Sub", ("mean",), {}),
    ("Div", ("std",), {}),
)


def with_preprocessing(
    data: bytes, image_size: int, input_size: int, mean: Colour, std: Colour
) -> bytes:
    """A model that takes uint8 is kept as it is. One that takes float [batch, 3, height, width]
    gets resizing and (x / 255 - mean) / std put in front; `input_size` fills in open dimensions.
    """
    model = parse(data)
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    if len(inputs) != 1:
        raise PeerError(f"it has {len(inputs)} inputs, and must have one")
    (image,) = inputs
    tensor = image.type.tensor_type
    if tensor.elem_type == onnx.TensorProto.UINT8:
        return data
    if tensor.elem_type != onnx.TensorProto.FLOAT or len(tensor.shape.dim) != 4:
        raise PeerError("it must take float32 [batch, 3, height, width] or uint8 pixels")
    # A hair more, so that rounding down inside Resize lands on the size.
    scales = [((side.dim_value or input_size) + 1e-4) / image_size for side in tensor.shape.dim[2:]]
    for name, values, shape in (
        ("mean", 255 * np.array(mean), (1, 3, 1, 1)),
        ("std", 255 * np.array(std), (1, 3, 1, 1)),
        ("roi", [], (0,)),
        ("scales", [1, 1, *scales], (4,)),
    ):
        array = np.array(values, np.float32).reshape(shape)
        graph.initializer.append(numpy_helper.from_array(array, f"fededauth.{name}"))
    previous = "fededauth.pixels"
    for position, (operator, operands, attributes) in enumerate(_STEPS):
        result = image.name if operator == "Div" else f"fededauth.{operator}"
        sources = [previous, *(f"fededauth.{operand}" for operand in operands)]
        graph.node.insert(position, helper.make_node(operator, sources, [result], **attributes))
        previous = result
    image.CopyFrom(
        helper.make_tensor_value_info(
            "fededauth.pixels", onnx.TensorProto.UINT8, ["batch", image_size, image_size, 3]
        )
    )
    fitted: bytes = model.SerializeToString()
    return fitted
