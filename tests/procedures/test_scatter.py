"""MCD and S-estimators on data.

The iris values are those of robustbase 0.99.6 (`covMcd(alpha = 0.75, nsamp = 5000)`) and rrcov
(`CovSest(method = "sfast", eps = 1e-12)`) on the 50 versicolor rows.
"""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris, load_wine

import jaxdiscrim as jd
from jaxdiscrim import plot

IRIS, SPECIES = load_iris(return_X_y=True)
X = IRIS[50:100]
ESTIMATORS = pytest.mark.parametrize("estimator", [jd.MCD(), jd.SEstimator()], ids=["MCD", "S"])


def test_mcd_matches_robustbase():
    fit = jd.MCD().fit(X)
    raw = [0.45348950816, 0.14439046698, 0.26677350803, 0.08089059657]
    reweighted = [0.31637405908, 0.11541063836, 0.21233216516, 0.06486361824]
    np.testing.assert_allclose(fit.params.raw.covariance[0], raw, rtol=1e-5)
    np.testing.assert_allclose(fit.location, [5.913043478, 2.8, 4.219565217, 1.313043478])
    np.testing.assert_allclose(fit.covariance[0], reweighted, rtol=1e-5)
    assert np.flatnonzero(fit.outliers).tolist() == [18, 22, 33]
    np.testing.assert_array_equal(fit.predict(X), -fit.outliers.astype(int))


def test_s_estimator_matches_rrcov():
    fit = jd.SEstimator().fit(X)
    first_row = [0.34849906037, 0.12305876638, 0.21639506658, 0.06962044165]
    np.testing.assert_allclose(
        fit.location, [5.953605264, 2.810401076, 4.24727718, 1.318427454], 1e-5
    )
    np.testing.assert_allclose(fit.covariance[0], first_row, rtol=1e-4)


@given(st.integers(0, 2**32 - 1))
def test_raw_mcd_finds_the_best_subset(seed):
    x = np.random.default_rng(seed).standard_t(3, size=(12, 2))
    subsets = x[np.array(list(itertools.combinations(range(12), 9)))]
    offsets = subsets - subsets.mean(axis=1, keepdims=True)
    best = subsets[np.linalg.det(offsets.mT @ offsets).argmin()]
    np.testing.assert_allclose(jd.MCD(reweight=False).fit(x).location, best.mean(axis=0), atol=1e-9)


@ESTIMATORS
@given(seed=st.integers(0, 2**32 - 1))
def test_fit_is_affine_equivariant_and_ignores_an_extreme_row(estimator, seed):
    rng = np.random.default_rng(seed)
    matrix = (np.eye(4) + 0.3 * rng.normal(size=(4, 4))) * 10.0 ** rng.integers(-4, 5, 4)
    x, shift = X + 1e-3 * np.random.default_rng(0).normal(size=X.shape), 100 * abs(matrix).sum(0)
    x[0] = 50
    fit, moved = estimator.fit(x), x @ matrix + shift
    moved[0] = 1e300
    transformed = estimator.fit(moved)
    np.testing.assert_allclose(transformed.distances[1:], fit.distances[1:], rtol=1e-4)
    assert transformed.outliers[0]


@ESTIMATORS
def test_constant_and_redundant_columns_change_no_distance(estimator):
    wide = np.c_[X, np.full(len(X), 0.1), X[:, 0] + X[:, 1]]
    with pytest.warns(jd.FitWarning, match="rank 4 of 6"):
        fit = estimator.fit(wide)
    np.testing.assert_allclose(fit.distances, estimator.fit(X).distances, rtol=1e-3)


@ESTIMATORS
def test_weights_equal_repeated_rows(estimator):
    weights = np.tile([1, 1, 0, 2], 13)[:50]
    weights[-1] += 50 - weights.sum()
    expected = estimator.fit(np.repeat(X, weights, axis=0))
    np.testing.assert_allclose(
        estimator.fit(X, weights=weights).covariance, expected.covariance, 1e-6
    )


def test_gradient_in_the_data_matches_differences():
    estimator, direction = jd.SEstimator(), np.random.default_rng(0).normal(size=X.shape)

    def compute_variance(step):
        return estimator.fit(X + step * direction).covariance[0, 0]

    expected = (compute_variance(1e-4) - compute_variance(-1e-4)) / 2e-4
    with jax.enable_x64(True):
        assert jax.grad(compute_variance)(0.0) == pytest.approx(expected, rel=2e-3)


@ESTIMATORS
def test_large_float32_fit_recovers_the_clean_model(estimator):
    x = np.random.default_rng(0).normal(size=(30_000, 3)).astype(np.float32)
    x[:3000] += 8
    fit = estimator.fit(x + np.float32(100))
    assert fit.outliers[:3000].all()
    np.testing.assert_allclose(fit.location, 100, atol=0.03)
    np.testing.assert_allclose(fit.covariance / fit.covariance[0, 0], np.eye(3), atol=0.05)


def test_mcd_determinant_on_wine_is_no_larger_than_robustbase():
    x = load_wine().data
    subset = np.argsort(jd.MCD(41.5 / 178, reweight=False).fit(x).distances)[:137]
    assert (
        np.linalg.slogdet(np.cov(x[subset].T))[1] <= -4.09828176
    )  # That of `covMcd(alpha = 0.75)`.


def test_robust_lda_pools_the_estimates_of_each_class():
    fit = jd.RobustLDA(estimator=jd.MCD()).fit(IRIS[50:], SPECIES[50:])
    classes = [jd.MCD().fit(rows) for rows in (X, IRIS[100:])]
    np.testing.assert_allclose(fit.means, [each.location for each in classes])
    np.testing.assert_allclose(fit.covariance, np.mean([each.covariance for each in classes], 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.MCD(0.6), "alpha must be a share from 0 to 0.5"),
        (lambda: jd.SEstimator(0), "breakdown must be"),
        (lambda: jd.MCD().fit(X[:5]), "at least 6 rows for 4 columns"),
        (lambda: jd.RobustLDA(0.3, estimator=jd.MCD()), "alpha or estimator"),
        (lambda: jd.RobustLDA(estimator=jd.MCD()).fit(IRIS[:53], SPECIES[:53]), "class 1 has 3"),
    ],
)
def test_invalid_requests_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_distance_plot_shows_both_distances_and_literal_labels():
    frame = pd.DataFrame(X, index=[f"$x^{row}$" for row in range(len(X))])
    fit = jd.MCD().fit(frame)
    ax = plot.distances(fit, frame)
    offsets = X - X.mean(axis=0)
    classical = np.sqrt((offsets @ np.linalg.inv(np.cov(X.T)) * offsets).sum(axis=1))
    expected = np.c_[classical, fit.distances][fit.outliers]
    np.testing.assert_allclose(ax.collections[1].get_offsets(), expected)
    assert r"\$x^18\$" in [text.get_text() for text in ax.texts]


@pytest.mark.parametrize("procedure", [jd.RobustLDA, jd.QDA])
def test_a_class_that_lies_mostly_in_a_hyperplane_is_refused(procedure):
    x, y = IRIS[50:].copy(), SPECIES[50:]
    x[:, 3] = (np.arange(100) % 8 == 0) ^ (y == 2)
    with pytest.raises(ValueError, match="lie in one hyperplane"):
        procedure(estimator=jd.MCD()).fit(x, y)
