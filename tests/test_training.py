import numpy as np
import pytest
import torch

from fededauth_models import training
from fededauth_models.classifier import Classifier, starting_weights
from fededauth_models.deltas import check_delta, encode_delta, narrow
from fededauth_models.training import Trainer
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.messages import Recipe

RECIPE = Recipe(learning_rate=6e-4, batch_size=16, epochs=1, max_images=256, seed=0)


@pytest.fixture(scope="module")
def trainer(pretrained):
    return Trainer(pretrained[0], narrow(pretrained[1]), threads=1)


def test_training_learns(trainer, pretrained, train):
    frozen, weights = pretrained
    recipe = Recipe(6e-4, 16, 3, 256, 0)
    delta = trainer.train(narrow(weights), train.pixels[:256], train.labels[:256], recipe)
    network = Classifier(frozen | {name: weights[name] + delta[name] for name in weights})
    assert ((network.scores(train.pixels[256:]) > 0.5) == train.labels[256:]).mean() > 0.7


def test_one_site_leaves_no_trace_in_the_next(trainer, pretrained, train):
    model = narrow(pretrained[1])
    first, _, again = (
        trainer.train(model, train.pixels[part], train.labels[part], RECIPE)
        for part in (np.s_[:20], np.s_[20:50], np.s_[:20])
    )
    assert all(np.allclose(first[name], again[name], atol=1e-6) for name in first)


@pytest.mark.parametrize("count", [2, 3, 17])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_odd_sizes_and_one_class_train(trainer, pretrained, train, count, bfloat16, monkeypatch):
    monkeypatch.setattr(trainer, "bfloat16", bfloat16)
    pixels = train.pixels[:count, :64:2, :64:2] if bfloat16 else train.pixels[:count]
    delta = trainer.train(narrow(pretrained[1]), pixels, np.zeros(count, np.uint8), RECIPE)
    check_delta(encode_delta(delta), pretrained[1])
    assert delta["fc.bias"][0] > 0


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_images_are_declined(trainer, pretrained, train, count):
    with pytest.raises(InputError, match="at least 2"):
        trainer.train(narrow(pretrained[1]), train.pixels[:count], train.labels[:count], RECIPE)


def test_the_matrix_shortcut_equals_the_convolution():
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(6, 4, 3, padding=1, bias=False).requires_grad_(False)
    for side in (2, 3):
        maps = torch.randn(5, 6, side, side)
        torch.testing.assert_close(
            training._FrozenConvolution(convolution)(maps), convolution(maps)
        )


def test_weights_of_another_network_are_refused(pretrained):
    with pytest.raises(PeerError, match="not a ResNet-18"):
        Classifier(pretrained[1])
    with pytest.raises(InputError, match="must be a resnet18"):
        starting_weights("resnet50.a1_in1k", None)
