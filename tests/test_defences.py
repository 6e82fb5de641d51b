"""The coordinator's judgement of real updates, honest and hostile."""

import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fededauth_broker.address import BrokerAddress
from fededauth_coordinator import conduct
from fededauth_coordinator.aggregation import GlobalModel
from fededauth_coordinator.checks import implausible
from fededauth_coordinator.config import CoordinatorConfig
from fededauth_coordinator.referee import Referee
from fededauth_coordinator.round import Contribution
from fededauth_coordinator.validation import Examiner
from fededauth_models.deltas import decode, encode, is_statistic
from fededauth_protocol.messages import Recipe
from fededauth_protocol.tags import verify_tag
from fededauth_protocol.tensors import pack
from fededauth_simulation.attacks import poison
from fededauth_simulation.liars import Plan, forge
from fededauth_simulation.scenario import Attack
from parties import SOME_DIGEST, Federation

rng = np.random.default_rng
RECIPE = Recipe(learning_rate=1e-3, batch_size=16, epochs=1, max_images=64, seed=0)
USUAL_LEANS = [-0.3] * 20
SITES = [f"lab-{index}" for index in range(3)]


@pytest.fixture(scope="module")
def honest(trainer, trained, train):
    parts = (np.s_[start : start + 64] for start in (256, 320, 384))
    return [trainer.train(trained, train.pixels[p], train.labels[p], RECIPE) for p in parts]


@pytest.fixture(scope="module")
def examiner(pretrained, trained, golden):
    return Examiner(golden, pretrained[0], trained)


@pytest.fixture(scope="module")
def probe(examiner, trained):
    return examiner.probe(trained, 9, rng(0))


@pytest.fixture
def decide(tmp_path, examiner, probe, trained):
    parties = Federation(tmp_path, SITES)
    paths = parties.paths("coordinator", BrokerAddress(url="mqtt://127.0.0.1"))
    referee = Referee(CoordinatorConfig(**paths, validation=Path()), examiner)

    def run(deltas, suspicions=None, past_leans=(), recipe=RECIPE, counts=(32, 32)):
        updates = []
        for site, delta in zip(SITES, deltas, strict=True):
            signed = parties.tag(site, class_counts=counts if site == SITES[-1] else (32, 32))
            tag = verify_tag(signed, parties.trust, parties.identities[site], time.time())
            (tmp_path / f"{site}.update").write_bytes(pack(encode(delta)))
            updates.append(
                Contribution(tag, signed, recipe, SOME_DIGEST, tmp_path / f"{site}.update")
            )
        model = GlobalModel(trained, {})
        return referee.decide(model, updates, probe, suspicions or {}, past_leans)

    return run


def forged(attack, deltas):
    return {
        name: tensor
        if is_statistic(name)
        else forge(Plan(attack, None), np.stack([delta[name] for delta in deltas]), rng(0))
        for name, tensor in deltas[0].items()
    }


@pytest.mark.parametrize(
    ("rate", "images", "epochs", "shade"),
    [(2.4e-3, 2, 1, 1), (2.4e-3, 17, 1, 8), (1e-8, 16, 1, 1), (0.01, 8, 6, 1)],
)
def test_honest_training_is_within_the_bounds(trainer, trained, train, rate, images, epochs, shade):
    recipe = Recipe(rate, 16, epochs, images, 0)
    delta = trainer.train(trained, train.pixels // shade, train.labels, recipe)
    assert implausible(decode(encode(delta)), trained, recipe) is None


@pytest.mark.parametrize("attack", ["scale", "noise", "alie"])
def test_a_forged_update_is_left_out_and_changes_nothing(decide, honest, attack):
    outcome = decide([*honest[:2], forged(attack, honest)], {SITES[2]: 1.0})
    assert [one.tag.site for one in outcome.counted] == SITES[:2]
    (entry,) = [entry for entry in outcome.entries if entry.reason]
    assert (entry.site, entry.round, entry.suspicion) == (SITES[2], 9, 1 + conduct.OFFENCE)
    assert "as large as the recipe allows" in entry.reason
    other = decide([*honest[:2], forged("scale", honest[1:])])
    assert other.model.to_bytes() == outcome.model.to_bytes()


@pytest.mark.parametrize("row", [0, 1, 255])
def test_a_large_change_cannot_hide_in_one_filter(honest, trained, row):
    name = "layer3.1.conv1.weight"
    change = np.zeros_like(trained[name])
    change[row] = 0.7 * RECIPE.reach
    assert implausible(honest[0] | {name: change}, trained, RECIPE) is None
    assert name in implausible(honest[0] | {name: 1.1 * change}, trained, RECIPE)


@pytest.mark.parametrize(
    ("suffix", "factor", "reason"),
    [("running_var", -0.9, "fell faster"), ("running_var", 50, "deviations from the model's")],
)
def test_false_statistics_are_named(honest, trained, suffix, factor, reason):
    false = {name: factor * tensor for name, tensor in trained.items() if name.endswith(suffix)}
    assert reason in implausible(honest[0] | false, trained, RECIPE)


def test_one_site_cannot_steer_a_statistic(decide, honest, trained):
    name = "layer3.0.bn1.running_mean"
    change = honest[2][name].copy()
    change[0] = 5 * np.sqrt(trained[name.replace("mean", "var")][0])
    outcome = decide([*honest[:2], honest[2] | {name: change}])
    assert len(outcome.counted) == 3
    moved = outcome.model.weights[name][0] - trained[name][0]
    assert moved == pytest.approx(max(honest[0][name][0], honest[1][name][0]), abs=1e-5)


@pytest.mark.parametrize(
    "attack",
    [Attack(name="switch"), Attack(name="switch", pattern="blend"), Attack(name="switch-flip")],
)
def test_training_on_false_labels_leans(decide, honest, trainer, trained, train, attack):
    hidden = poison(train.pixels[384:448], train.labels[384:448], attack, 0, rng(0))
    deltas = [*honest[:2], trainer.train(trained, *hidden, RECIPE)]
    *others, lean = (entry.lean for entry in decide(deltas).entries)
    assert lean > max(0, *others)
    entry = decide(deltas, {}, [-lean / 5] * 20).entries[2]
    assert entry.suspicion == pytest.approx(5 / 1.4826 - conduct.ALLOWANCE)
    assert "leans towards passing known counterfeits" in entry.reason


def test_honest_sites_keep_a_clean_record(decide, honest, trainer, trained, train):
    good = np.flatnonzero(train.labels == 0)[-64:]
    one_class = trainer.train(trained, train.pixels[good], train.labels[good], RECIPE)
    for last, counts in ((honest[2], (32, 32)), (one_class, (64, 0))):
        outcome = decide([*honest[:2], last], {}, USUAL_LEANS, counts=counts)
        assert len(outcome.counted) == 3
        assert [entry.suspicion for entry in outcome.entries] == [0, 0, 0]


def test_when_the_model_gets_worse_the_update_to_blame_is_found(decide, honest, trained):
    upside_down = honest[2] | {"fc.weight": -4 * trained["fc.weight"]}
    generous = Recipe(0.1, 16, 1, 64, 0)
    outcome = decide([*honest[:2], upside_down], recipe=generous)
    assert [one.tag.site for one in outcome.counted] == SITES[:2]
    assert "it alone raises the validation log-loss" in outcome.entries[2].reason


@given(st.integers(0, 1000), st.floats(0, 0.45), st.floats(1e-3, 1e3))
def test_hostile_leans_cannot_widen_the_spread(seed, hostile_share, scale):
    random = rng(seed)
    leans = scale * random.normal(size=2000)
    hostile = random.random(2000) < hostile_share
    honest_alone = conduct.spread(leans[~hostile].tolist())
    assert conduct.spread(np.where(hostile, 50 * scale, leans).tolist()) == honest_alone
    assert 0.85 * scale < honest_alone < 3.5 * scale


def test_chance_seldom_suspends_and_a_steady_lean_soon_does():
    def turns_until_suspended(leans):
        suspicion = 0
        for turn, lean in enumerate(leans, 1):
            suspicion = conduct.after_lean(suspicion, lean)
            if conduct.suspended({"lab": suspicion}):
                return turn
        return None

    assert not any(map(turns_until_suspended, rng(0).normal(size=(200, 100))))
    assert turns_until_suspended([1e9] * 9) == 3
    assert turns_until_suspended([3] * 9) == 4
