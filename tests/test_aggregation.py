import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fededauth_coordinator import aggregation, rules
from fededauth_coordinator.aggregation import GlobalModel, aggregate
from fededauth_coordinator.config import RoundSettings
from fededauth_coordinator.round import Contribution
from fededauth_models.deltas import check_delta, decode, decode_tensor, encode
from fededauth_protocol.errors import PeerError
from fededauth_protocol.tags import verify_tag
from fededauth_protocol.tensors import pack
from parties import SOME_DIGEST

LIKE = {"w": np.zeros((2, 1, 1, 1)), "b": np.zeros(1)}

stacks = st.builds(
    lambda count, seed: np.random.default_rng(seed).normal(size=(count, 30)).astype(np.float32),
    st.integers(7, 20),
    st.integers(0, 1000),
)


@given(stacks)
def test_rules_equal_the_textbook_ones(stack):
    weights = np.arange(1, len(stack) + 1)
    close = {"rtol": 1e-4, "atol": 1e-6}
    expected = np.average(stack, 0, weights)
    mean = rules.weighted_mean(([("w", row)] for row in stack), weights.tolist())
    np.testing.assert_allclose(mean["w"], expected, **close)
    np.testing.assert_allclose(rules.median(stack), np.median(stack, 0), **close)
    expected = stats.trim_mean(stack, 2.5 / len(stack))
    np.testing.assert_allclose(rules.trimmed_mean(stack, 2), expected, **close)
    sums = [sum(sorted(((stack - row) ** 2).sum(1))[1 : len(stack) - 3]) for row in stack]
    assert rules.krum([stack[:, :11], stack[:, 11:]], 2) == np.argmin(sums)


def contributions(federation, folder, values, counts):
    for index, (value, count) in enumerate(zip(values, counts, strict=True)):
        signed = federation.tag("lab-a", class_counts=count)
        tag = verify_tag(signed, federation.trust, federation.identities["lab-a"], time.time())
        delta = {"w": np.full((2, 1, 1, 1), value, np.float32), "b": np.float32([value])}
        (folder / str(index)).write_bytes(pack(encode(delta)))
        yield Contribution(tag, signed, None, SOME_DIGEST, folder / str(index))


@pytest.mark.parametrize(
    ("rule", "expected"), [("fedavg", 288), ("trimmed-mean", 5), ("median", 5), ("krum", 2.5)]
)
def test_each_rule_over_spooled_updates(federation, tmp_path, rule, expected):
    spooled = [*contributions(federation, tmp_path, [1, 2, 2.5, 5, 7.5, 998, 1000], [(5, 5)] * 7)]
    delta = aggregate(spooled, LIKE, RoundSettings(rule=rule), 256)
    np.testing.assert_allclose([*delta["w"].ravel(), *delta["b"]], expected, rtol=1e-5)


@pytest.mark.parametrize("precision", ["int8", "float32"])
@pytest.mark.parametrize("values", [1, 500, 1 << 24])
def test_the_size_of_a_block_changes_no_result(
    federation, tmp_path, monkeypatch, values, precision
):
    monkeypatch.setattr(aggregation, "_STACKED_VALUES", values)
    monkeypatch.setattr(rules, "_CACHED_VALUES", values)
    random, updates = np.random.default_rng(0), []
    spooled = [*contributions(federation, tmp_path, range(9), [(5, 5)] * 9)]
    for one in spooled:
        shapes = {"w": (7, 3, 3, 3), "bn.running_var": (5,), "fc": (2, 100)}
        encoded = encode({n: random.random(s, np.float32) for n, s in shapes.items()}, precision)
        one.file.write_bytes(pack(encoded))
        updates.append(decode(encoded))
    stacks = {name: np.stack([one[name] for one in updates]) for name in shapes}
    medians = {name: np.median(stack, 0) for name, stack in stacks.items()}
    for rule, expected in {
        "fedavg": medians | {name: stacks[name].mean(0) for name in ("w", "fc")},
        "median": medians,
        "trimmed-mean": {name: stats.trim_mean(stack, 0.25) for name, stack in stacks.items()},
        "krum": updates[rules.krum(stacks.values(), 2)],
    }.items():
        result = aggregate(spooled, updates[0], RoundSettings(rule=rule), 256)
        for name in shapes:
            np.testing.assert_allclose(result[name], expected[name], rtol=1e-5, strict=True)


def test_an_update_must_come_in_the_precision_that_was_asked_for():
    weights = {"w": np.ones((1, 1, 1, 1), np.float32)}
    check_delta(encode(weights, "float32"), weights, "float32")
    for sent, asked in (("int8", "float32"), ("float32", "int8")):
        with pytest.raises(PeerError, match="wrong tensors"):
            check_delta(encode(weights, sent), weights, asked)


def test_weight_comes_from_the_tag_and_is_capped(federation, tmp_path):
    spooled = [*contributions(federation, tmp_path, [0, 1], [(50, 50), (45_000, 45_000)])]
    assert aggregate(spooled, LIKE, RoundSettings(), 300)["b"] == pytest.approx(0.75)


def test_a_site_with_one_class_has_little_say(federation, tmp_path):
    spooled = [*contributions(federation, tmp_path, [0, 1], [(50, 50), (100, 0)])]
    assert aggregate(spooled, LIKE, RoundSettings(), 300)["b"] == pytest.approx(1 / 21)


@pytest.mark.parametrize("rule", ["trimmed-mean", "median", "krum"])
@pytest.mark.parametrize("sizes", [{"cohort": 5}, {"cohort": 10, "quorum": 6}])
def test_a_robust_rule_refuses_a_small_cohort(rule, sizes):
    with pytest.raises(ValueError, match="at least 7"):
        RoundSettings(rule=rule, **sizes)


def test_momentum_moves_weights_but_keeps_variances_positive():
    model = GlobalModel({"w": np.float32([0]), "bn.running_var": np.float32([1])}, {})
    for _ in range(2):
        delta = {"w": np.float32([1]), "bn.running_var": -0.9 * model.weights["bn.running_var"]}
        model = GlobalModel.from_bytes(model.step(delta, 0.5).to_bytes())
    assert model.weights["w"] == pytest.approx(2.5)
    assert model.weights["bn.running_var"] == pytest.approx(0.01, rel=1e-4)


@given(st.integers(0, 1000), st.sampled_from([0, 1e-9, 1e-3, 10]))
def test_int8_deltas_are_within_half_a_step(seed, scale):
    delta = {"w": (np.random.default_rng(seed).normal(size=(4, 3, 3, 3)) * scale).astype("f4")}
    encoded = encode(delta)
    check_delta(encoded, delta)
    error = np.abs(decode_tensor("w", encoded.get) - delta["w"]).max()
    assert error <= np.abs(delta["w"]).max() / 253


def test_a_delta_that_would_overflow_is_refused():
    weights = {"w": np.ones((1, 1, 1, 1), np.float32)}
    with pytest.raises(PeerError, match="out of range"):
        check_delta(encode({"w": weights["w"] * 1e30}), weights)
