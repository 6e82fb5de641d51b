"""Run an ONNX model that someone else made, on stacks of 8-bit images. No torch."""

from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from fededauth_models.images import Pixels
from fededauth_protocol.errors import PeerError

MAX_OUTPUT_WIDTH = 4096
"""Numbers per image. An encoder with a wider output could pass the photo through."""
BATCH = 32
TOLERANCE = 1e-3
"""How far two results for one image may differ, as a share of their length."""

onnxruntime.disable_telemetry_events()


class OnnxModel:
    """Takes uint8 [batch, size, size, 3] and gives float32 [batch, width]."""

    def __init__(
        self, model: bytes, image_size: int, threads: int = 0, *, vet: bool = True
    ) -> None:
        """Do without `vet`, whose import is slow, only if the results stay on this machine."""
        if vet:
            from fededauth_models.vetting import require_plain_graph

            require_plain_graph(model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        probe = probe_images(image_size)
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            outputs, alone = self._run(probe), self._run(probe[:1])[0]
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise PeerError(f"it does not run on a batch of images: {error}") from None
        output = outputs[0]
        if (
            len(outputs) != 1
            or not isinstance(output, np.ndarray)
            or (output.dtype, output.ndim, output.shape[:1]) != (np.float32, 2, (len(probe),))
        ):
            raise PeerError("it must have one output, of float32 [batch, width]")
        self.width: int = output.shape[1]
        if not 0 < self.width <= MAX_OUTPUT_WIDTH:
            raise PeerError(
                f"it gives {self.width} numbers for each image, and the limit is {MAX_OUTPUT_WIDTH}"
            )
        if alone.shape != output[:1].shape or not relative_error(alone, output[:1]) <= TOLERANCE:
            raise PeerError("its result for an image depends on the others in the batch")

    def __call__(self, pixels: Pixels) -> NDArray[np.float32]:
        result = np.empty((len(pixels), self.width), np.float32)
        for start in range(0, len(pixels), BATCH):
            result[start : start + BATCH] = self._run(pixels[start : start + BATCH])[0]
        return result

    def _run(self, pixels: Pixels) -> Any:
        return self._session.run(None, {self._session.get_inputs()[0].name: pixels})


def probe_images(size: int) -> Pixels:
    """Noise at brightnesses far apart, which shows up any statistic taken over the batch."""
    noise = np.random.default_rng(0).random((5, size, size, 3))
    return (noise * np.linspace(20, 255, 5).reshape(5, 1, 1, 1)).astype(np.uint8)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    lengths = np.linalg.norm(expected, axis=1).clip(1e-12)
    return float((np.linalg.norm(actual - expected, axis=1) / lengths).max())
