"""What int8 both ways costs in accuracy: the same rounds with and without them."""

import numpy as np

from cells import Cells, paired, table
from fededauth_coordinator.aggregation import GlobalModel
from fededauth_coordinator.rules import weighted_mean
from fededauth_models.classifier import Classifier, starting_weights
from fededauth_models.deltas import decode, encode
from fededauth_models.detector import THRESHOLD
from fededauth_models.metrics import measure
from fededauth_models.recipes import TrainingSettings
from fededauth_models.training import Trainer
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import make_sites

ROUNDS, COHORT, LAST = 17, 3, 3


def train(cells: Cells, *, encoded: bool) -> np.ndarray:
    """The test scores after each of the last rounds."""
    settings, random = TrainingSettings(), np.random.default_rng(0)
    frozen, weights = starting_weights(settings, 64)
    trainer, model, scores = Trainer(frozen, weights), GlobalModel(weights, {}), []
    sites = [site.images for site in make_sites(Scenario(data=cells.corpus))]
    for number in range(ROUNDS):
        cohort = [sites[index] for index in random.permutation(len(sites))[:COHORT]]
        sent, deltas = decode(encode(model.weights)) if encoded else model.weights, []
        for images in cohort:
            recipe = settings.recipe(number / ROUNDS, len(images), number)
            delta = trainer.train(sent, images.pixels, images.labels, recipe)
            deltas.append(decode(encode(delta)) if encoded else delta)
        sizes = [len(images) for images in cohort]
        mean = weighted_mean((one.items() for one in deltas), sizes)
        model = model.step(mean, settings.server_momentum)
        if number >= ROUNDS - LAST:
            scores.append(Classifier(frozen | model.weights).scores(cells.test.pixels))
    return np.array(scores)


def main() -> None:
    cells, right, rows = Cells("precision", __doc__), {}, []
    for name in ("float32", "encoded"):
        if not (file := cells.work / f"{name}.npy").exists():
            np.save(file, train(cells, encoded=name == "encoded"))
        scores, labels = np.load(file), cells.test.labels
        right[name] = ((scores >= THRESHOLD) == labels).mean(0)
        loss = np.mean([measure(labels, one).log_loss for one in scores])
        difference = paired(right[name], right["float32"])
        rows.append([name, f"{right[name].mean():.1%} ({difference})", f"{loss:.3f}"])
    table(["On the wire", "Accuracy", "Log-loss"], rows)


if __name__ == "__main__":
    main()
