import itertools

import jax
import numpy as np
import pytest

import jaxdiscrim as jd
from jaxdiscrim._procedures.covariance.reweighted_mcd import _find_mcd_subset

MIXING = np.array([[1, 0.8, 0, 0], [0, 0.6, 0.3, 0], [0, 0, 2, 1], [0, 0, 0, 0.1]])


def draw_sample(n, seed):
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 3
    return (2.5 * np.eye(3, 4)[y] + rng.normal(size=(n, 4))) @ MIXING, y


X, Y = draw_sample(300, 0)
TEST_X, TEST_Y = draw_sample(30_000, 1)


def compute_test_error(procedure, x):
    return (procedure.fit(x, Y).predict(TEST_X) != TEST_Y).mean()


def test_robust_lda_error_is_close_to_lda_on_clean_data():
    assert compute_test_error(jd.RobustLDA(), X) < compute_test_error(jd.LDA(), X) + 0.01


@pytest.mark.parametrize("spoil", ["clump", "scatter", "cell"])
def test_outliers_are_flagged_and_increase_the_error_by_under_one_percent(spoil):
    x, rows = X.copy(), np.arange(1 if spoil == "cell" else 30)
    if spoil == "cell":
        x[0, 1] = 9999
    else:
        x[rows] = [8, -8, 0, 8] if spoil == "clump" else 50 * x[rows[::-1]]
    assert jd.RobustLDA().fit(x, Y).outliers[rows].all()
    assert (
        compute_test_error(jd.RobustLDA(), x)
        < compute_test_error(jd.RobustLDA(), X) + 0.01
        < compute_test_error(jd.LDA(), x)
    )


@pytest.mark.optimized
def test_robust_lda_is_consistent_at_the_normal_model():
    fit = jd.RobustLDA().fit(TEST_X, TEST_Y)
    whitening = np.linalg.inv(MIXING)
    np.testing.assert_allclose(whitening.T @ fit.covariance @ whitening, np.eye(4), atol=0.03)
    assert np.trace(whitening.T @ fit.covariance @ whitening) == pytest.approx(4, rel=0.015)
    np.testing.assert_allclose(fit.means @ whitening, 2.5 * np.eye(3, 4), atol=0.04)
    assert fit.outliers.mean() == pytest.approx(0.025, abs=0.004)


def test_raw_subset_has_the_minimum_determinant():
    x = np.random.default_rng(0).standard_t(3, size=(14, 2)).astype(np.float32)
    best = min(
        itertools.combinations(range(14), 10), key=lambda h: np.linalg.det(np.cov(x[list(h)].T))
    )
    kept, _ = jax.jit(_find_mcd_subset)(jd.Sample(x), 4, jax.random.key(0))
    assert tuple(np.flatnonzero(kept)) == best


def test_class_mean_of_a_mostly_zero_column_is_estimated():
    rng = np.random.default_rng(0)
    x = np.column_stack(
        [X[:, :3], np.where((Y == 2) & (rng.random(300) < 0.6), 1 + rng.random(300), 0)]
    )
    x[0, 3] = 9999
    fit = jd.RobustLDA().fit(x, Y)
    assert fit.outliers[0]
    assert fit.outliers.mean() < 0.08
    assert fit.means[2, 3] == pytest.approx(0.9, abs=0.2)


def test_robust_lda_rejects_too_few_rows():
    with pytest.raises(ValueError, match="p > n"):
        jd.RobustLDA().fit(X[:7], Y[:7])
