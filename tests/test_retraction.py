"""Sites that teach one trigger are found by their updates, and what they taught is taken back."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fededauth_coordinator.conduct import Entry
from fededauth_coordinator.echoes import echoing
from fededauth_coordinator.ledger import Ledger
from fededauth_coordinator.retraction import Kept, retract
from fededauth_models.deltas import encode
from fededauth_protocol.tensors import pack

SITES = [f"lab-{index:02d}" for index in range(40)]


def history(seed, group, shared, lean, sites=40, turns=4):
    """In cohorts of three. The first `group` sites share a direction."""
    random, owner = np.random.default_rng(seed), np.tile(np.arange(sites), turns)
    vectors = random.normal(size=(len(owner), 4000))
    vectors += 0.15 * random.normal(size=(len(SITES), 4000))[owner]
    vectors[owner < group] += shared * random.normal(size=4000)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    leans = random.normal(size=len(owner)) + lean * (owner < group)
    return vectors @ vectors.T, [SITES[one] for one in owner], np.arange(len(owner)) // 3, leans


@given(st.integers(0, 1000), st.integers(2, 16))
def test_colluding_sites_are_found(seed, group):
    found = echoing(*history(seed, group, 0.3, 1.5))
    assert found[:group] == SITES[:group]
    assert len(found) <= group + 1


def test_chance_a_lean_alone_or_an_echo_alone_is_seldom_enough():
    for group, shared, lean in ((0, 0, 0), (5, 0, 3), (5, 0.3, -1.5)):
        assert sum(bool(echoing(*history(seed, group, shared, lean))) for seed in range(20)) <= 1


def test_one_site_that_echoes_itself_is_taken_back_only_if_it_clearly_leans():
    cosines, sites, rounds, leans = history(0, 1, 0.5, 0)
    for lean, expected in ((0.4, []), (2, SITES[:1])):
        leans[:: len(SITES)] = lean
        assert echoing(cosines, sites, rounds, leans) == expected


@pytest.mark.parametrize(("group", "expected"), [(2, []), (4, SITES[:4])])
def test_a_faint_echo_counts_only_if_more_than_two_sites_share_it(group, expected):
    cosines, sites, rounds, leans = history(0, 0, 0, 0)
    inside = np.isin(sites, SITES[:group])
    between = np.outer(inside, inside) & np.not_equal.outer(sites, sites)
    cosines[between], leans[inside] = 7.5 / 4 / 4000**0.5, 0.5
    assert echoing(cosines, sites, rounds, leans) == expected


def test_a_few_honest_sites_are_not_accused_by_chance():
    assert not any(echoing(*history(seed, 0, 0, 0, 7, 6)) for seed in range(200))


def test_updates_that_moved_nothing_do_not_make_the_rest_stand_out():
    for seed in range(10):
        cosines, *rest = history(seed, 0, 0, 0, 12, 1)
        cosines[:3] = cosines[:, :3] = 0
        assert echoing(cosines, *rest) == []


@pytest.mark.parametrize(("deviations", "expected"), [(10, []), (16, [SITES[0], SITES[20]])])
def test_sites_with_one_turn_each_need_a_louder_echo(deviations, expected):
    cosines, sites, rounds, leans = history(0, 0, 0, 0, turns=1)
    cosines[0, 20] = cosines[20, 0] = deviations / 4000**0.5
    leans[[0, 20]] = 0.6
    assert echoing(cosines, sites, rounds, leans) == expected


@pytest.mark.parametrize("sites", [["a"], ["a", "b"] * 10, [*"abcdef"]])
def test_too_little_history_accuses_nobody(sites):
    count = len(sites)
    assert echoing(np.ones((count, count)), sites, np.arange(count), np.ones(count)) == []


def test_a_part_of_what_echoing_sites_sent_is_taken_back(tmp_path, pretrained, trained, golden):
    random, name = np.random.default_rng(0), "layer2.1.conv1.weight"
    weights = {key: one for key, one in trained.items() if one.ndim < 4 or key == name}
    frozen, shape = pretrained[0] | trained, trained[name].shape
    trigger, updates, taught = random.normal(size=shape), [], 0
    for turn in range(36):
        hostile = turn % 12 < 2
        delta = (1e-5 * (random.normal(size=shape) + 0.3 * hostile * trigger)).astype(np.float32)
        (tmp_path / str(turn)).write_bytes(pack(encode({name: delta})))
        lean = random.normal() + 2 * hostile
        updates.append(Kept(SITES[turn % 12], turn, lean, 0.25, tmp_path / str(turn)))
        taught += hostile * 0.25 * delta / (1 - 0.5)
    less, sites = retract(updates, golden, frozen, weights, 0.5)
    assert sites == SITES[:2]
    np.testing.assert_allclose(weights[name] - less[name], 0.4 * taught, atol=5e-7)
    honest = [one for one in updates if one.site not in sites]
    assert retract(honest, golden, frozen, weights, 0.5) == (weights, [])


@pytest.mark.parametrize(
    ("left_out", "sent", "expected"), [(1, 1, False), (2, 4, True), (3, 14, False), (4, 14, True)]
)
def test_what_chance_gives_in_a_long_training_is_no_sign(federation, left_out, sent, expected):
    reasons = ["it leans"] * left_out + [""] * (sent - left_out)
    with closing(Ledger(federation.party("coordinator"))) as ledger:
        ledger.add_entries([Entry("lab-a", n, 1.6, 0, why) for n, why in enumerate(reasons, 1)])
        assert ledger.has_offences() == expected
