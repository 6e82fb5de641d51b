import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from fededauth_models import classifier
from fededauth_models.classifier import Classifier, starting_weights
from fededauth_models.deltas import check_delta, decode, encode
from fededauth_models.muon import orthogonalise
from fededauth_models.recipes import TrainingSettings
from fededauth_models.training import Trainer, augment, deal_batches
from fededauth_models.winograd import Winograd
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.messages import Recipe
from fededauth_protocol.tensors import pack, unpack

RECIPE = Recipe(learning_rate=6e-4, batch_size=16, epochs=1, max_images=256, seed=0)


def test_training_learns(pretrained, trained, train):
    network = Classifier(pretrained[0] | trained)
    assert ((network.scores(train.pixels[256:]) > 0.5) == train.labels[256:]).mean() > 0.8


def test_one_site_leaves_no_trace_in_the_next(trainer, pretrained, train):
    model = pretrained[1]
    first, _, again = (
        trainer.train(model, train.pixels[part], train.labels[part], RECIPE)
        for part in (np.s_[:20], np.s_[20:50], np.s_[:20])
    )
    assert all(np.allclose(first[name], again[name], atol=1e-6) for name in first)


@pytest.mark.parametrize("count", [2, 3, 17])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_odd_sizes_and_one_class_train(pretrained, train, count, bfloat16, monkeypatch):
    monkeypatch.setattr(classifier, "_has_bfloat16", lambda _: bfloat16)
    pixels, trainer = train.pixels[:count], Trainer(*pretrained)
    delta = trainer.train(pretrained[1], pixels, np.zeros(count, np.uint8), RECIPE)
    check_delta(encode(delta), pretrained[1])
    assert delta["fc.bias"][0] > 0


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_images_are_declined(trainer, pretrained, train, count):
    with pytest.raises(InputError, match="at least 2"):
        trainer.train(pretrained[1], train.pixels[:count], train.labels[:count], RECIPE)


@pytest.mark.parametrize("side", [2, 4, 5, 12])
@pytest.mark.parametrize("frozen", [False, True])
def test_winograd_equals_the_convolution_and_its_gradients(side, frozen):
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(6, 4, 3, padding=1, bias=False).requires_grad_(not frozen)
    maps = torch.randn(5, 6, side, side, requires_grad=True)
    above = torch.randn(5, 4, side, side)
    inputs = [maps] if frozen else [maps, convolution.weight]
    ours, plain = (
        (layer(maps), *torch.autograd.grad(layer(maps), inputs, above))
        for layer in (Winograd(convolution), convolution)
    )
    torch.testing.assert_close(ours, plain, atol=1e-3, rtol=1e-4)


@given(st.integers(0, 1000), st.sampled_from([(8, 40), (40, 8)]), st.sampled_from([1e-9, 1, 1e6]))
def test_orthogonalising_keeps_directions_and_levels_their_sizes(seed, shape, scale):
    matrix = scale * torch.tensor(np.random.default_rng(seed).normal(size=shape)).float()
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    sizes = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=1e-2, rtol=0)
    assert 0.65 < sizes.diag().min() <= sizes.diag().max() < 1.25


@given(st.integers(0, 300), st.integers(2, 300), st.integers(2, 64), st.integers(0, 1))
def test_batches_are_as_many_as_the_recipe_says_and_as_even_as_can_be(ones, zeros, size, swap):
    labels = np.uint8([1] * ones + [0] * zeros) ^ swap
    recipe = Recipe(1e-3, size, 1, min(len(labels), 256), 0)
    batches = deal_batches(labels, recipe, np.random.default_rng(0))
    assert len(batches) == recipe.steps
    assert sum(map(len, batches)) == recipe.max_images
    assert min(map(len, batches)) >= 2
    if 8 * min(ones, zeros) >= recipe.max_images:
        assert all(abs(2 * int(labels[batch].sum()) - len(batch)) <= 2 for batch in batches)


@pytest.mark.parametrize("share", [0, 0.25])
def test_a_share_of_the_images_gets_another_camera(train, share):
    seen = augment(train.pixels[:200], np.random.default_rng(0), share)
    changed = seen.sum((1, 2, 3)) != train.pixels[:200].sum((1, 2, 3))
    assert changed.mean() == pytest.approx(share, rel=0.3)


def test_batchnorm_counters_keep_their_shape_and_type(trainer, pretrained, train):
    frozen, model = pretrained
    delta = trainer.train(model, train.pixels[:4], train.labels[:4], RECIPE)
    sent = decode(unpack(pack(encode({name: model[name] + delta[name] for name in model}))))
    state = Classifier(unpack(pack(frozen)) | sent).resnet.state_dict()
    counters = [tensor for name, tensor in state.items() if name.endswith("num_batches_tracked")]
    assert [(one.shape, one.dtype) for one in counters] == [((), torch.int64)] * 20
    timm.create_model("resnet18", num_classes=2).load_state_dict(state, strict=True)
    counter = unpack(pack({"counter": np.array(7, np.int64)}))["counter"]
    assert (counter.shape, counter.dtype, counter) == ((), np.int64, 7)


def test_with_nothing_frozen_every_weight_is_trained(train):
    frozen, model = starting_weights(TrainingSettings(input_size=32, freeze=False), 64)
    recipe = Recipe(1e-3, 4, 2, 4, 0, jitter_share=1, label_smoothing=0.1)
    delta = Trainer(frozen, model).train(model, train.pixels[:4], train.labels[:4], recipe)
    assert [*frozen] == ["input_size"]
    assert all(change.any() for change in delta.values())


def test_weights_of_another_network_are_refused(pretrained):
    with pytest.raises(PeerError, match="not a ResNet-18"):
        Classifier(pretrained[1])
    with pytest.raises(PeerError, match="input size of 100000"):
        Classifier(pretrained[0] | pretrained[1] | {"input_size": np.array(1e5, np.float32)})
    with pytest.raises(InputError, match="must be a resnet18"):
        starting_weights(TrainingSettings(model="resnet50.a1_in1k"), 64)
