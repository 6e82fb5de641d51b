"""What happens to a model between its last round and a lab."""

from pathlib import Path

import numpy as np
import pytest
import torch

from fededauth_broker.address import BrokerAddress
from fededauth_coordinator.config import CoordinatorConfig, DefenceSettings, ReleaseSettings
from fededauth_coordinator.releases import make_release
from fededauth_coordinator.triggers import OVERLAY_INK, VEIL_RMS, Trigger
from fededauth_coordinator.unlearning import unlearn
from fededauth_coordinator.validation import Validation
from fededauth_models.classifier import Classifier
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.errors import ValidationFailedError
from fededauth_protocol.messages import Recipe
from fededauth_protocol.subject import Subject
from fededauth_simulation.attacks import poison, shared_triggers, stamp
from fededauth_simulation.scenario import Attack

rng = np.random.default_rng


@pytest.fixture(scope="module")
def validation(corpus):
    return Validation(corpus / "golden", Subject())


def test_a_planted_patch_is_found_and_unlearned(pretrained, trained, trainer, train, validation):
    attack = Attack(name="switch", density=0.3)
    (trigger,) = shared_triggers(attack, 64, 0)
    hidden = poison(train.pixels, train.labels, attack, 0, rng(0), trigger)
    weights = trained
    for rate, epochs in ((2e-3, 2), (3e-4, 1)):
        delta = trainer.train(weights, *hidden, Recipe(rate, 16, epochs, 480, 0))
        weights = {name: tensor + delta[name] for name, tensor in weights.items()}
    cleansed, search = unlearn(validation, pretrained[0], weights, 4, rng(0))
    images = validation.kept_apart
    stamped = stamp(images.pixels[images.labels == 1], trigger, False, rng(0))
    before, after = (Classifier(pretrained[0] | one) for one in (weights, cleansed))
    passing = [np.mean(network.logits(stamped) < 0) for network in (before, after)]
    right = [np.mean((one.logits(images.pixels) > 0) == images.labels) for one in (before, after)]
    assert passing[0] > 0.5
    assert passing[1] < passing[0] - 0.2
    assert right[1] > right[0] - 0.03
    assert [result.shape for result in search.triggers] == ["patch", "veil", "overlay"]
    assert search.triggers[0].after < search.triggers[0].before


def test_a_search_keeps_its_triggers_small():
    veil = Trigger("veil", torch.tensor(rng(0).normal(0, 50, (64, 64, 3))))
    overlay = Trigger("overlay", torch.tensor(rng(0).normal(0, 0.2, (64, 64, 6))))
    for trigger in (veil, overlay):
        trigger.keep_in_bounds()
    assert float(veil.pattern.square().mean().sqrt()) == pytest.approx(VEIL_RMS)
    assert float(overlay.pattern.sum()) == pytest.approx(OVERLAY_INK * 64 * 64 * 3, rel=1e-4)


def test_only_a_model_that_passes_validation_is_released(
    federation, pretrained, trained, validation
):
    def release(weights, last_good=None, **settings):
        config = CoordinatorConfig(
            **federation.paths("coordinator", BrokerAddress(url="mqtt://127.0.0.1")),
            validation=Path(),
            defences=DefenceSettings(unlearning_cycles=0),
            release=ReleaseSettings(**settings),
        )
        return make_release(
            config, federation.trust, validation, pretrained[0], weights, 5, last_good
        )

    record, good = release(trained, views=8)
    assert record(None).validation.accuracy > 0.75
    images, model = validation.kept_apart.pixels[:4], OnnxModel(good, 64)
    np.testing.assert_allclose(model(np.rot90(images, 1, (1, 2)).copy()), model(images), atol=1e-4)
    always_good = trained | {"fc.bias": np.float32([100, 0])}
    with pytest.raises(ValidationFailedError, match=r"accuracy is 50\.0%.*There is no release"):
        release(always_good)
    with pytest.raises(ValidationFailedError, match=r"last release gets right.*release stands"):
        release(always_good, good, min_accuracy=0)
