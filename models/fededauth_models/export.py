"""Export a torch module that takes 8-bit images to ONNX, and check the result against torch."""

import logging
import warnings

import torch

from fededauth_models.runtime import TOLERANCE, OnnxModel, probe_images, relative_error
from fededauth_protocol.errors import FedEDAuthError


def export_onnx(module: torch.nn.Module, image_size: int, output: str) -> bytes:
    pixels = probe_images(image_size)
    for noisy in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            (torch.from_numpy(pixels[:3]),),
            input_names=["pixels"],
            output_names=[output],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=18,
            verbose=False,
        )
        expected = module(torch.from_numpy(pixels)).numpy()
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter records stack traces, with the paths of this machine.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    for tensor in graph.initializer:
        tensor.ClearField("metadata_props")
    data: bytes = model.SerializeToString()
    error = relative_error(OnnxModel(data, image_size)(pixels), expected)
    if not error <= TOLERANCE:
        raise FedEDAuthError(f"The ONNX export differs from torch by {error:.1e}, so is not used.")
    return data
