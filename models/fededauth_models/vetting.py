"""Look through an ONNX graph that someone else made, before it is run."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError, Message

from fededauth_protocol.errors import PeerError

# With these a graph can run for ever, or give one image different results.
_FORBIDDEN_OPERATORS = ("Loop", "Random", "Multinomial", "Bernoulli", "DynamicQuantize")


def parse(model: bytes) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(model)
    except DecodeError:
        raise PeerError("it is not an ONNX file") from None


def require_plain_graph(model: bytes) -> None:
    for part in _parts(parse(model)):
        if isinstance(part, onnx.TensorProto) and (
            part.data_location == onnx.TensorProto.EXTERNAL or part.external_data
        ):
            raise PeerError("it reads external data")
        if isinstance(part, onnx.NodeProto):
            operator = str(part.op_type)  # It comes as bytes if it is not UTF-8.
            if part.domain not in ("", "ai.onnx") or not onnx.defs.has(operator):
                raise PeerError(f"it uses the custom operator {part.domain}.{operator}")
            if part.op_type.startswith(_FORBIDDEN_OPERATORS):
                raise PeerError(f"it uses the operator {part.op_type}, which is not allowed")


def _parts(message: Message) -> Iterator[Message]:
    """Every message at any depth: subgraphs, functions and attributes can hide tensors too."""
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _parts(child)
