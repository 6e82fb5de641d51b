"""The gate that refuses photos which cannot be assessed."""

import numpy as np
import pytest

from fededauth_coordinator.usability import Strangeness
from fededauth_models.detector import Detector
from fededauth_models.graph import Graph
from fededauth_models.runtime import OnnxModel


@pytest.mark.parametrize("seed", range(3))
def test_new_chips_are_no_stranger_than_those_of_the_fit(seed):
    """With more features than photos, and three near copies of each."""
    random = np.random.default_rng(seed)
    photos, new = random.normal(size=(80, 120)), random.normal(size=(500, 120))
    rows = np.arange(240) % 80
    chips, others = random.normal(photos[rows], 0.1), random.normal(0.5, 1.5, (200, 120))
    strangeness = Strangeness.fit(chips, rows, others)
    assert np.abs(strangeness.z_scores(new).mean(0)).max() < 1
    assert np.quantile(strangeness.z_scores(random.normal(0.5, 1.5, (50, 120))).mean(1), 0.1) > 2


def test_the_graph_gives_the_mean_of_the_z_scores():
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(60, 4, 4, 3), dtype=np.uint8)
    features = pixels.transpose(0, 3, 1, 2).reshape(60, -1).astype(float)
    strangeness = Strangeness.fit(features[:40], np.arange(40), features[40:] / 2)
    graph = Graph("strangeness", 4)
    strangeness.add_to(graph, graph.add("Flatten", graph.pixels()))
    found = OnnxModel(graph.model().SerializeToString(), 4, 1)(pixels)[:, 0]
    assert found == pytest.approx(strangeness.z_scores(features).mean(1), abs=1e-3)


def test_the_sites_have_no_say_in_what_is_refused(released, trained, train):
    name = "layer2.0.conv1.weight"
    other = released.make(trained | {name: -trained[name]}, images="golden", min_accuracy=0)
    ours, theirs = (one(train.pixels[:20]) for one in (released.detector, Detector.of(*other)))
    assert np.array_equal(ours.flaw_odds, theirs.flaw_odds)
    assert not np.allclose(ours.logits, theirs.logits, atol=0.5)
