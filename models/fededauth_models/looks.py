"""What a photo looks like, as ONNX: the features that tell whether it can be assessed.

They come from the pretrained network, not the trained one. Training forgets what a chip is, since
all its images are of chips; and the sites have no say in these.
"""

import numpy as np
import onnx

from fededauth_models.classifier import Classifier
from fededauth_models.graph import Graph
from fededauth_models.images import Pixels

CONTENT, EXPOSURE = slice(256, 512), slice(512, 541)
"""Among the features: those of layer3, which say what is in the photo; and `_exposure`."""
_SIDE = 80
"""Of the network's input. At 64 px, a dark circuit board passes for a chip more often."""


def looks_model(pretrained: Classifier, examples: Pixels) -> onnx.ModelProto:
    """The square root of each channel's mean after the stem and layers 1 to 3; and `_exposure`."""
    graph = Graph("looks", examples.shape[1])
    add, pixels = graph.add, graph.pixels()
    step = [max(1, graph.size // _SIDE)] * 2
    reduced = add("AveragePool", pixels, kernel_shape=step, strides=step)
    means = (add("GlobalAveragePool", one) for one in graph.stages(pretrained, reduced, _SIDE, 3))
    features = add("Sqrt", add("Flatten", add("Concat", *means, axis=1)))
    add("Concat", features, _exposure(graph, pixels), axis=1)
    return graph.int8_model(examples)


def _exposure(graph: Graph, pixels: str) -> str:
    """How sharp the image is, and how much of it is burnt out.

    Sharpness is the logarithm of a second difference's mean size, and of its 4-norm, over 1, 2 and
    4 steps, each in its weakest and its strongest of four directions; with their differences.
    """
    add, kernels = graph.add, np.zeros((3, 4, 9, 9))
    for scale, step in enumerate((1, 2, 4)):
        for direction, way in enumerate(np.array([(0, 1), (1, 0), (1, 1), (1, -1)])):
            kernels[scale, direction, *(4 + np.outer(way, [-step, 0, step]))] = 1, -2, 1
    grey, spacing = add("ReduceMean", pixels, [1]), [max(1, round(graph.size / 64))] * 2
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
