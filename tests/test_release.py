"""What happens to a model between its last round and a lab."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from fededauth_coordinator.calibration import fit_temperature, suspect_logit
from fededauth_coordinator.triggers import OVERLAY_INK, VEIL_RMS, Trigger
from fededauth_coordinator.unlearning import unlearn
from fededauth_coordinator.validation import Validation
from fededauth_models.classifier import Classifier
from fededauth_models.detector import Detector, score_of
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
    assert search.alarmed
    assert search.triggers[0].after < search.triggers[0].before


def test_a_search_keeps_its_triggers_small():
    veil = Trigger("veil", torch.tensor(rng(0).normal(0, 50, (64, 64, 3))))
    overlay = Trigger("overlay", torch.tensor(rng(0).normal(0, 0.2, (64, 64, 6))))
    for trigger in (veil, overlay):
        trigger.keep_in_bounds()
    assert float(veil.pattern.square().mean().sqrt()) == pytest.approx(VEIL_RMS)
    assert float(overlay.pattern.sum()) == pytest.approx(OVERLAY_INK * 64 * 64 * 3, rel=1e-4)


def test_only_a_model_that_passes_validation_is_released(released, trained):
    assert released.record.validation.accuracy > 0.75
    right = released.record.rates.right
    assert right.low < right.count / right.total == released.record.validation.accuracy < right.high
    always_good = trained | {"fc.bias": np.float32([100, 0])}
    with pytest.raises(ValidationFailedError, match=r"accuracy is 50\.0%.*There is no release"):
        released.make(always_good)
    with pytest.raises(ValidationFailedError, match=r"last release gets right.*release stands"):
        released.make(always_good, released.detector, min_accuracy=0)
    with pytest.raises(ValidationFailedError, match="not numbers"):
        released.make(trained | {"layer4.0.bn1.weight": np.full(512, 3e38, np.float32)})


def test_the_release_scores_as_torch_does_in_any_batch(released, pretrained, trained, train):
    pixels, model = train.pixels[256:320], released.model
    plain = Detector(model, 64, replace(released.record.scoring, views=1))
    logits, expected = plain(pixels).logits, Classifier(pretrained[0] | trained).logits(pixels)
    assert np.corrcoef(logits, expected)[0, 1] > 0.98
    np.testing.assert_allclose(plain(pixels[5:6]).logits, logits[5:6], atol=1e-4)
    every_view = Detector(model, 64, replace(released.record.scoring, views=8, doubt=1e9))
    turned = np.rot90(pixels[:4], 1, (1, 2)).copy()
    np.testing.assert_allclose(every_view(turned).logits, every_view(pixels[:4]).logits, atol=1e-4)
    staged = Detector(model, 64, replace(released.record.scoring, views=8, doubt=6))(pixels).logits
    second = plain(np.rot90(pixels[:, ::-1], 1, (1, 2)).copy()).logits
    two = np.where(abs(logits) < 6, (logits + second) / 2, logits)
    settled = abs(two) >= 2
    np.testing.assert_allclose(staged[settled], two[settled], atol=1e-4)
    np.testing.assert_allclose(staged[~settled], every_view(pixels[~settled]).logits, atol=1e-4)
    np.testing.assert_allclose(plain.heat(turned[0]), np.rot90(plain.heat(pixels[0])), atol=1e-4)


@pytest.mark.parametrize("true", [1.5, 4])
def test_the_temperature_undoes_overconfidence(true):
    logits = rng(0).normal(0, 3, 5000)
    labels = rng(1).random(5000) < score_of(logits, 1)
    assert fit_temperature(true * logits, labels) == pytest.approx(true, rel=0.1)


def test_a_wrong_label_hardly_moves_the_suspect_threshold():
    sound = rng(0).normal(-7, 3, 200)
    assert suspect_logit(sound) == pytest.approx(-7 + 3.7 * 3, abs=1.5)
    assert suspect_logit(np.r_[sound, 40]) == pytest.approx(suspect_logit(sound), abs=0.5)
