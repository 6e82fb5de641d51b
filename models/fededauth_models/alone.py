"""The detector that a site would have without the federation."""

from fededauth_models.classifier import Classifier, starting_weights
from fededauth_models.folders import ImageSet
from fededauth_models.metrics import measure
from fededauth_models.recipes import TrainingSettings
from fededauth_models.training import Trainer
from fededauth_protocol.release import Metrics

PASSES = 8
"""Over the site's images: more than the federation's default makes."""


def measure_alone(own: ImageSet, test: ImageSet, settings: TrainingSettings) -> Metrics:
    """Train by the federation's recipe on `own`, and score `test`."""
    frozen, weights = starting_weights(settings, own.pixels.shape[1])
    trainer = Trainer(frozen, weights)
    turns = PASSES * -(-len(own) // settings.max_images)
    for turn in range(turns):
        recipe = settings.recipe(turn / turns, len(own), turn)
        delta = trainer.train(weights, own.pixels, own.labels, recipe)
        weights = {name: tensor + delta[name] for name, tensor in weights.items()}
    return measure(test.labels, Classifier(frozen | weights).scores(test.pixels))
