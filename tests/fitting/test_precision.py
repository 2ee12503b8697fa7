"""Where rounding would change a result, it is recomputed or the call fails."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxdiscrim as jd

Y = np.arange(1000) % 2
CLEAN_X = np.random.default_rng(0).normal(size=(1000, 2)) + np.outer(Y, [0, 1])


def make_nearly_collinear_data(deviation):
    common = deviation * CLEAN_X[:, 0]
    return np.column_stack([common, common + CLEAN_X[:, 1]]).astype(np.float32)


def make_data_with_outlier(value):
    return np.vstack([np.full(2, value), CLEAN_X[1:]]).astype(np.float32)


@pytest.mark.parametrize("procedure", [jd.LDA(), jd.Logistic(), jd.IndicatorRegression()], ids=type)
def test_float32_fit_of_nearly_collinear_columns_is_accurate_or_reports_precision_loss(procedure):
    traced = jax.jit(lambda x: procedure.fit(x, Y))
    for x in (
        make_nearly_collinear_data(1e3),
        make_nearly_collinear_data(3e4),
        make_data_with_outlier(9999),
        make_data_with_outlier(99999),
    ):
        expected = procedure.fit(x.astype(float), Y).predict(x)
        assert (procedure.fit(x, Y).predict(x) != expected).mean() < 0.005
        fit = traced(x)
        if fit.status != jd.Status.PRECISION_LOST:
            assert (fit.predict(x) != expected).mean() < 0.005
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(CLEAN_X, Y).predict(CLEAN_X)
    x = make_nearly_collinear_data(1e3)
    assert (procedure.fit(x, Y).predict(x) != reference).mean() < 0.01
    assert traced(x).status == jd.Status.PRECISION_LOST


@pytest.mark.parametrize("row", [0, 500])
def test_float32_variance_is_accurate_with_an_outlier_at_any_index(row):
    x, y = np.tile(CLEAN_X, (200, 1)).astype(np.float32), np.tile(Y, 200)
    x[row, 0] = 9999
    expected = np.mean([x[y == label, 0].var(ddof=1, dtype=float) for label in (0, 1)])
    assert jd.LDA().fit(x, y).covariance[0, 0] == pytest.approx(expected, rel=1e-3)


def test_analyses_of_nearly_collinear_columns_equal_those_in_float64():
    x = make_nearly_collinear_data(1e3)
    narrow, wide = (jd.cross_validate(jd.LDA(), each, Y) for each in (x, x.astype(float)))
    assert narrow.error == pytest.approx(wide.error, abs=0.002)
    ranks = jd.bootstrap(jd.LDA(), x, Y, of=lambda fit: fit.rank, n_replicates=4)
    np.testing.assert_array_equal(ranks.values, 2)


@pytest.mark.parametrize(
    ("dtype", "value"), [(np.float32, 999999), (np.float32, 1e9), (float, 1e8), (float, 1e14)]
)
def test_correctly_classified_extreme_value_does_not_change_logistic_slopes(dtype, value):
    x = CLEAN_X.astype(dtype)
    expected = jd.Logistic().fit(CLEAN_X, Y, weights=np.arange(1000) != 1).rule.coef
    x[1, 1] = value
    fit = jd.Logistic().fit(x, Y)
    assert not fit.separated
    np.testing.assert_allclose(fit.rule.coef, expected, atol=1e-4)


@pytest.mark.parametrize("procedure", [jd.LDA(), jd.TrimmedKMeans(2), jd.TClust(2)], ids=type)
def test_traced_predictions_fail_where_float32_merges_the_rows(procedure):
    x = CLEAN_X + np.outer(Y, [0, 4])
    near, far = (procedure.fit(x + offset, Y) for offset in (0, 1e8))
    np.testing.assert_array_equal(jax.jit(near.rule.predict)(x), near.rule.predict(x))
    np.testing.assert_array_equal(jax.jit(far.predict)(x + 1e8), -1)
    assert np.isnan(jax.jit(far.rule.scores)(x + 1e8)).all()
    assert np.isnan(jax.jit(jd.error_rate)(far, jd.Sample(x + 1e8, Y)))
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(far.rule.predict)(x + 1e8), near.rule.predict(x))


def test_a_traced_error_fails_where_float32_merges_the_classes_of_a_model():
    model = jd.GaussianMixture(np.array([-1, 1]) + 1e8)
    assert np.isnan(jax.jit(jd.error_rate)(jd.bayes_rule(model), model))


@pytest.mark.parametrize("offset", [1e8, 1e11])
def test_fit_separates_close_clusters_far_from_the_other_rows(offset):
    true_labels = np.repeat([0, 0, 0, 1, 2], 60)
    centers = np.zeros((3, 40))
    centers[1:, 0], centers[2, 1] = offset, 3
    x = centers[true_labels] + 0.1 * np.random.default_rng(0).normal(size=(300, 40))
    fit = jd.TrimmedKMeans(3, alpha=0).fit(x)
    np.testing.assert_array_equal(
        fit.labels, cdist(centers, fit.centers).argmin(axis=1)[true_labels]
    )
    assert sorted(fit.sizes) == [60, 60, 180]
