"""Large host samples, which NumPy reduces to their class moments."""

import functools

import jax
import numpy as np
import pytest

import jaxdiscrim as jd
from tests.compilations import record_compilations

ROW_COUNT = 140_000


@pytest.fixture(scope="module")
def data():
    generator = np.random.default_rng(0)
    y = generator.choice(3, ROW_COUNT, p=[0.6, 0.39, 0.01])
    x = generator.normal(size=(ROW_COUNT, 8)) * (1 + y[:, None]) + y[:, None] + 1e6
    return x, y, generator.integers(0, 4, ROW_COUNT)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_moments_equal_those_of_numpy(data, order, is_weighted):
    x, y, weights = data
    x, counts = np.asarray(x, order=order), weights if is_weighted else np.ones(ROW_COUNT, int)
    lda, qda = (
        procedure.fit(x, y, weights=weights if is_weighted else None)
        for procedure in (jd.LDA(), jd.QDA())
    )
    classes = [np.repeat(x, counts * (y == code), axis=0) - 1e6 for code in range(3)]
    covariances = np.array([np.cov(rows.T) for rows in classes])
    degrees = np.array([len(rows) - 1 for rows in classes])
    np.testing.assert_allclose(lda.means - 1e6, [rows.mean(0) for rows in classes], atol=1e-9)
    np.testing.assert_allclose(lda.priors, (degrees + 1) / counts.sum(), rtol=1e-14)
    np.testing.assert_allclose(qda.covariances, covariances, atol=1e-11)
    np.testing.assert_allclose(lda.covariance, np.average(covariances, 0, degrees), atol=1e-11)


def test_a_new_row_count_beyond_the_buckets_compiles_nothing(data):
    x, y, _ = data
    jd.LDA().fit(x, y)
    with record_compilations() as names:
        jd.LDA().fit(x[1:], y[1:])
    assert names == []


def test_a_class_without_rows_is_never_predicted(data):
    x, y, _ = data
    fit = jd.LDA().fit(x, y, classes=[0, 1, 2, 3])
    assert fit.priors[3] == 0
    np.testing.assert_array_equal(fit.predict(x[:200]), jd.LDA().fit(x, y).predict(x[:200]))


def test_a_nearly_singular_covariance_is_checked_on_the_rows(data):
    x, y, _ = data
    x = x - 1e6
    assert jd.LDA().fit(np.c_[x[:, :7], x[:, 0] + x[:, 1]], y).rank == 7
    with pytest.raises(ValueError, match="LDA failed"):
        jd.LDA().fit(np.c_[x[:, :7], x[:, 0] + 1e-9 * x[:, 7]], y)


def test_overflow_raises(data):
    with pytest.raises(ValueError, match="LDA failed"):
        jd.LDA().fit(data[0] * 1e200, data[1])


@pytest.mark.filterwarnings("ignore:Least squares masks")
@pytest.mark.parametrize("is_weighted", [False, True])
def test_indicator_regression_checks_the_same_rows_as_its_kernel(data, is_weighted):
    x, y, weights = data
    procedure, weights = jd.IndicatorRegression(max_checked=5000), weights if is_weighted else None
    fit = procedure.fit(x - 1e6, y, weights=weights)
    with jax.enable_x64(True):
        expected = procedure.fit(jax.device_put(x - 1e6), y, weights=weights)
    assert fit.n_checked == 5000
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-11), fit, expected)
