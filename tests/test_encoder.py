import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from fededauth_authenticator.config import EncoderSettings
from fededauth_authenticator.encoder import load_encoder
from fededauth_models.runtime import OnnxModel, relative_error
from fededauth_models.vit import TimmEncoder
from fededauth_protocol.errors import InputError, PeerError

FLOAT, UINT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8


def test_an_embedding_does_not_depend_on_its_batch_mates(encoder, train):
    together = encoder.embed(train.pixels[:33])
    alone = np.concatenate([encoder.embed(image[None]) for image in train.pixels[:33]])
    white = np.full((7, 64, 64, 3), 255, np.uint8)
    with_glare = encoder.embed(np.concatenate([white, train.pixels[:33]]))[7:]
    assert max(relative_error(alone, together), relative_error(with_glare, together)) < 1e-5


@pytest.mark.parametrize("threads", [1, 2])
def test_an_embedding_is_what_exact_arithmetic_gives(encoder, train, threads):
    """CPUs differ only in how they round. Whatever CPU runs this is held to float64 torch."""
    settings = EncoderSettings()
    exact = TimmEncoder(settings.name, None, 64, settings.input_size, settings.blocks).double()
    with torch.no_grad():
        expected = exact(torch.tensor(train.pixels[:16])).numpy()
    assert expected.dtype == np.float64
    assert relative_error(OnnxModel(encoder.onnx, 64, threads)(train.pixels[:16]), expected) < 1e-4


def test_the_export_holds_no_path_of_this_machine(encoder):
    assert b".py" not in b"".join(
        node.SerializeToString() for node in onnx.load_from_string(encoder.onnx).graph.node
    )


@pytest.mark.parametrize(
    "settings",
    [
        EncoderSettings(name="vit_small_patch14_dinov2.lvd142m", input_size=56, blocks=2),
        EncoderSettings(name="resnet18.tv_in1k", blocks=0),
    ],
)
def test_another_timm_model_can_be_the_encoder(settings, train):
    embeddings = load_encoder(settings, 64).embed(train.pixels[:3])
    assert len(embeddings) == 3
    assert relative_error(embeddings[:1], embeddings[1:2]) > 0.01


def test_a_model_cannot_be_cut_beyond_its_depth():
    with pytest.raises(InputError, match="has 12 ViT blocks"):
        load_encoder(EncoderSettings(blocks=13), 64)


def model(nodes, kind=UINT8, shape=("n", 64, 64, 3), constants=()):
    graph = helper.make_graph(
        nodes,
        "encoder",
        [helper.make_tensor_value_info("x", kind, shape)],
        [helper.make_tensor_value_info("y", FLOAT, None)],
        constants,
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def mean_over(axes, source="f", result="y", keep=0):
    return helper.make_node("ReduceMean", [source], [result], axes=axes, keepdims=keep)


CAST = helper.make_node("Cast", ["x"], ["f"], to=FLOAT)


def test_a_float_onnx_encoder_gets_its_preprocessing(tmp_path):
    nodes = [mean_over([2], "x", "m"), helper.make_node("Flatten", ["m"], ["y"])]
    (tmp_path / "own.onnx").write_bytes(model(nodes, FLOAT, ("n", 3, 99, 99)))
    settings = EncoderSettings(onnx=tmp_path / "own.onnx", mean=(0.5, 0.5, 0), std=(0.5, 1, 1))
    orange = np.tile(np.uint8([255, 51, 0]), (2, 64, 64, 1))
    np.testing.assert_allclose(
        load_encoder(settings, 64).embed(orange), [np.repeat([1, -0.3, 0], 99)] * 2, 1e-3
    )


def external_constant():
    tensor = numpy_helper.from_array(np.zeros(3, np.float32), "w")
    onnx.external_data_helper.set_external_data(tensor, "elsewhere.bin")
    tensor.ClearField("raw_data")
    return helper.make_node("Constant", [], ["w"], value=tensor)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"not a model", "not an ONNX file"),
        (model([CAST, helper.make_node("Flatten", ["f"], ["y"])]), "12288 numbers"),
        (model([CAST, mean_over([1, 2])], shape=(1, 64, 64, 3)), "does not run on a batch"),
        (model([CAST, mean_over([1])]), "one output"),
        (model([CAST, external_constant(), mean_over([1, 2])]), "external data"),
        (
            model([CAST, helper.make_node("Gelu", ["f"], ["y"], domain="com.microsoft")]),
            "custom operator",
        ),
        (model([CAST, helper.make_node("RandomNormalLike", ["f"], ["y"])]), "not allowed"),
        (
            model(
                [
                    CAST,
                    mean_over([0], result="m", keep=1),
                    helper.make_node("Add", ["f", "m"], ["s"]),
                    mean_over([1, 2], "s"),
                ]
            ),
            "depends on the others in the batch",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsafe_encoder_is_refused(data, reason):
    with pytest.raises(PeerError, match=reason):
        OnnxModel(data, 64)
