import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis
from sklearn.covariance import shrunk_covariance

from fededauth_authenticator.config import Suspicion
from fededauth_authenticator.published import Gaussian, PublishedScore, micro_cluster

WIDTH = 200


def honest(count, random):
    """More dimensions than golden images, with heavy tails and a few strong axes."""
    labels = random.integers(2, size=count).astype(np.uint8)
    spread = random.standard_t(8, (count, WIDTH)) / np.sqrt(np.arange(1, WIDTH + 1))
    return (spread + 0.2 * labels[:, None]).astype(np.float32), labels


@pytest.fixture(scope="module")
def golden():
    return honest(300, np.random.default_rng(0))


@pytest.fixture(scope="module")
def score(golden):
    return PublishedScore(*golden, Suspicion())


@given(st.integers(5, 40), st.integers(2, 40), st.floats(0.05, 1))
def test_mahalanobis_equals_the_textbook_one(count, width, shrinkage):
    sample, points = np.random.default_rng(count).normal(size=(2, count, width)).astype("f4")
    inverse = np.linalg.inv(shrunk_covariance(np.cov(sample.T, bias=True), shrinkage))
    expected = [mahalanobis(point, sample.mean(0), inverse) for point in points]
    np.testing.assert_allclose(Gaussian(sample, shrinkage).mahalanobis(points), expected, 1e-3)


def test_about_one_honest_embedding_in_a_hundred_is_an_outlier(score):
    assert 0.002 < score.figures(*honest(5000, np.random.default_rng(1))).outlier_fraction < 0.04


@pytest.mark.parametrize("size", [20, 100, 3000])
def test_the_cutoff_holds_its_rate_at_any_size(score, size):
    random = np.random.default_rng(size)
    sites = [honest(size, random) for _ in range(60 if size < 1000 else 10)]
    flagged = [
        score.figures(*site).suspicion > score.cutoffs(site[1], (0.05,))[0] for site in sites
    ]
    assert np.mean(flagged) <= 0.12


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_a_shifted_site_is_over_the_cutoff(score, seed):
    embeddings, labels = honest(40, np.random.default_rng(seed))
    assert score.figures(embeddings + 0.1, labels).suspicion > score.cutoffs(labels, (0.001,))[0]


def test_the_score_is_the_weighted_sum(golden):
    weights = Suspicion(outlier_weight=5, shift_weight=3, cluster_weight=2, exponent=1.5)
    embeddings, labels = honest(60, np.random.default_rng(2))
    embeddings[:30] = 0.1 * embeddings[:30] + 4 * np.isin(np.arange(WIDTH), range(20))
    result = PublishedScore(*golden, weights).figures(embeddings, labels)
    assert 0.5 <= result.outlier_fraction < 0.6
    assert result.micro_cluster > 1
    assert result.suspicion == pytest.approx(
        5 * result.outlier_fraction**1.5 + 3 * result.mean_shift + 2 * result.micro_cluster
    )


def test_a_micro_cluster_must_be_compact_and_far():
    golden, site = np.random.default_rng(0).normal(size=(2, 100, 8))
    assert micro_cluster(golden, site) == 0
    assert micro_cluster(golden, 3 * site + 10) == 0
    assert micro_cluster(golden, 0.2 * site + 10) == pytest.approx(10, rel=0.1)
