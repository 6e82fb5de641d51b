"""Turn trained weights into a release, or say why they must not be one."""

import time

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score
from torch.optim.swa_utils import update_bn

from fededauth_coordinator.calibration import calibrate, export
from fededauth_coordinator.config import CoordinatorConfig
from fededauth_coordinator.unlearning import unlearn
from fededauth_coordinator.validation import MAX_WATCHED, Validation, first_of_each_class, log_loss
from fededauth_models.classifier import Classifier
from fededauth_models.deltas import is_statistic
from fededauth_models.detector import THRESHOLD, Detector, differ
from fededauth_models.folders import ImageSet, Labels
from fededauth_models.metrics import measure
from fededauth_protocol.errors import ValidationFailedError
from fededauth_protocol.names import digest_of
from fededauth_protocol.release import Release
from fededauth_protocol.signed import Signed
from fededauth_protocol.tensors import Array, Tensors, pack
from fededauth_protocol.trust import Trust

_MUCH_BETTER, _CHANCE = 0.8, 3.0


def make_release(
    config: CoordinatorConfig,
    trust: Trust,
    validation: Validation,
    frozen: Tensors,
    start: Tensors,
    weights: Tensors,
    rounds: int,
    head: Signed,
    last_good: Detector | None,
    *,
    alarmed: bool = False,
) -> tuple[Release, bytes]:
    """It is validated as the very ONNX file that labs will run.

    `start` is the weights before any training.
    """
    search, defences = None, config.defences
    random = np.random.default_rng([config.rounds.seed, rounds])
    weights = _with_fitting_statistics(validation.watched, frozen, weights)
    if defences.enabled and (cycles := defences.unlearning_cycles):
        weights, search = unlearn(validation, frozen, weights, cycles, random, alarmed=alarmed)
    network, images = Classifier(frozen | weights), validation.kept_apart
    # Int8 cannot show NaN, so these are looked for before the export.
    if not np.isfinite(network.logits(images.pixels)).all():
        raise _failed(rounds, "some of its scores are not numbers", last_good)
    model = export(network, Classifier(frozen | start), validation.watched, random, config.threads)
    scoring, readings = calibrate(model, images, config.release.views, config.threads)
    failure = _too_weak(images.labels, readings.scores, config.release.min_accuracy)
    if last_good and not failure:
        failure = _worse(images.labels, readings.scores, last_good(images.pixels).scores)
    if failure:
        raise _failed(rounds, failure, last_good)
    release = Release(
        federation=trust.federation,
        rounds=rounds,
        created=time.time(),
        model=digest_of(model),
        weights=digest_of(pack(frozen | weights)),
        image_size=trust.image_size,
        classes=trust.classes,
        preprocessing="chip-crop/1",
        scoring=scoring,
        validation=measure(images.labels, readings.scores),
        rates=readings.rates(images.labels),
        audit=head,
        trigger_search=search,
    )
    return release, model


def _failed(rounds: int, reason: str, last_good: Detector | None) -> ValidationFailedError:
    kept = "The last good release stands." if last_good else "There is no release."
    return ValidationFailedError(f"The model of round {rounds} failed validation: {reason}. {kept}")


def _with_fitting_statistics(watched: ImageSet, frozen: Tensors, weights: Tensors) -> Tensors:
    """After only a few rounds, the sites' BatchNorm statistics still lag the weights.

    They rest on far more images than ours, so they stay unless ours do much better.
    """
    images, network = first_of_each_class(watched, MAX_WATCHED), Classifier(frozen | weights)
    before = log_loss(network, images)
    update_bn(torch.tensor(images.pixels).tensor_split(-(-len(images) // 64)), network)
    after = log_loss(network, images)
    if after > _MUCH_BETTER * before - _CHANCE / len(images):
        return weights
    return weights | {name: network.tensors[name].numpy() for name in weights if is_statistic(name)}


def _too_weak(labels: Labels, scores: Array, least: float) -> str | None:
    """By the mean over classes, which a model cannot reach by always giving the commoner one."""
    accuracy = balanced_accuracy_score(labels, scores >= THRESHOLD)
    if accuracy < least:
        return f"its balanced accuracy is {accuracy:.1%}, and {least:.1%} is needed"
    return None


def _worse(labels: Labels, scores: Array, earlier: Array) -> str | None:
    now, before = ((one >= THRESHOLD) == labels for one in (scores, earlier))
    lost, gained = int((before & ~now).sum()), int((now & ~before).sum())
    if lost > gained and differ(lost, gained):
        return f"it misjudges {lost} images that the last release gets right, and mends {gained}"
    return None
