import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import softmax
from scipy.stats import multivariate_normal

import jaxdiscrim as jd
from tests.devices import make_cpu_mesh
from tests.procedures.oracles import WEIGHTS, X, Y, fit_ignoring_warnings

ROWS = [70, 83, 133]
MODEL = jd.GaussianMixture([[0, 0], [1, 1]], [np.eye(2), [[3, 0.5], [0.5, 0.5]]], priors=[0.4, 0.6])
CONSTANT_IN_ONE_CLASS = np.c_[X[:, :3], X[:, 3] * (Y > 0)]


def select_rows(rows):
    return np.isin(np.arange(len(Y)), rows) * 1.0


def compute_posteriors(x, weights, pooling, shrinkage=0):
    """The posteriors of regularised QDA, from NumPy's covariances and SciPy's densities."""
    class_weights = (np.arange(3)[:, None] == Y) * weights
    sizes = class_weights.sum(axis=1)
    own = np.array([np.cov(x.T, fweights=each.astype(int)) for each in class_weights])
    pooled = np.tensordot(sizes - 1, own, 1) / (sizes - 1).sum()
    shares = np.reshape(pooling, (-1, 1, 1))
    covariances = ((1 - shares) * own + shares * pooled) * (1 - shrinkage * (1 - np.eye(4)))
    means = class_weights @ x / sizes[:, None]
    scores = [multivariate_normal(*pair).logpdf(x) for pair in zip(means, covariances, strict=True)]
    return softmax(np.transpose(scores) + np.log(sizes), axis=1)


def test_posteriors_match_r_mass():
    # From MASS 7.3-60: predict(qda(x, y))$posterior and qda(x, y, CV = TRUE)$posterior.
    fitted = [
        [1.052723300174e-103, 0.3359441831241, 0.6640558168759],
        [4.102009268056e-114, 0.1543483309816, 0.8456516690184],
        [4.550669937647e-111, 0.6049611315125, 0.3950388684875],
    ]
    left_out = [
        [1.329043002400e-103, 0.16164225064995, 0.8383577493501],
        [4.504693280088e-114, 0.07133281721538, 0.9286671827846],
        [4.988739195402e-111, 0.66319758405317, 0.3368024159468],
    ]
    assert_allclose(jd.QDA().fit(X, Y).predict_proba(X)[ROWS], fitted, rtol=1e-9)
    _, scores = jd.QDA(priors=[1 / 3] * 3).score_leave_one_out(jd.Sample(X, Y))
    assert_allclose(softmax(scores, axis=1)[ROWS], left_out, rtol=1e-9)


@given(st.floats(0, 1), st.floats(0, 1))
def test_regularised_posteriors_match_the_formula_with_frequency_weights(pooling, shrinkage):
    fit = jd.QDA(pooling=pooling, shrinkage=shrinkage).fit(X, Y, weights=WEIGHTS)
    expected = compute_posteriors(X, WEIGHTS, pooling, shrinkage)
    assert_allclose(fit.predict_proba(X), expected, atol=1e-10)


def test_full_pooling_equals_lda():
    expected = jd.LDA().fit(X, Y).predict_proba(X)
    assert_allclose(jd.QDA(pooling=1).fit(X, Y).predict_proba(X), expected, atol=1e-12)


@given(st.integers(0, 2**32 - 1))
def test_posteriors_are_affine_invariant(seed):
    random = np.random.default_rng(seed)
    rotation = np.linalg.qr(random.normal(size=(4, 4)))[0]
    x = (X @ rotation + 1e4 * random.normal(size=4)) * 10 ** random.uniform(-6, 9, 4)
    expected = compute_posteriors(X, np.ones(150), 0.2)
    assert_allclose(jd.QDA(pooling=0.2).fit(x, Y).predict_proba(x), expected, atol=1e-8)


def test_redundant_columns_are_ignored():
    x = np.c_[X, np.ones(150), X.sum(axis=1)]
    fit = jd.QDA().fit(x, Y)
    assert fit.rank == 4
    assert_allclose(fit.predict_proba(x), compute_posteriors(X, np.ones(150), 0), atol=1e-10)


def test_a_class_with_few_rows_is_pooled_unless_regularisation_is_given():
    weights = select_rows(np.r_[:50, 50:58, 100:109])  # n_j - 1 is 7 and 8, and 2 p is 8.
    with pytest.warns(jd.FitWarning, match=r"under two rows per column.*0.364 for 1\."):
        fit = jd.QDA().fit(X, Y, weights=weights)
    assert_allclose(fit.predict_proba(X), compute_posteriors(X, weights, [0, 4 / 11, 0]), atol=1e-9)
    plain = jd.QDA(shrinkage=0).fit(X, Y, weights=weights)
    assert_allclose(plain.predict_proba(X), compute_posteriors(X, weights, 0), atol=1e-9)


def test_a_singular_class_is_pooled_and_reported():
    with pytest.warns(jd.FitWarning, match="singular covariance.*0.0755 for 0"):
        fit = jd.QDA().fit(CONSTANT_IN_ONE_CLASS, Y)
    expected = compute_posteriors(CONSTANT_IN_ONE_CLASS, np.ones(150), [4 / 53, 0, 0])
    assert_allclose(fit.predict_proba(CONSTANT_IN_ONE_CLASS), expected, atol=1e-10)


def test_qda_fits_more_columns_than_rows():
    random, y = np.random.default_rng(1), np.arange(20) % 2
    train, test = (y[:, None] + random.normal(size=(20, 60)) for _ in range(2))
    with pytest.warns(jd.FitWarning, match="the correlations shrunk by"):
        assert_array_equal(jd.QDA().fit(train, y).predict(test), y)


@pytest.mark.parametrize(
    "procedure",
    [jd.QDA(), jd.QDA(pooling=0.3), jd.QDA(costs=[[0, 1, 1], [1, 0, 9], [1, 2, 0]])],
    ids=["plain", "pooled", "costs"],
)
@pytest.mark.parametrize(
    ("x", "weights", "refit_count"),
    [
        (X, WEIGHTS, 0),
        (X, np.random.default_rng(0).uniform(0.1, 1, 150), 0),
        (X, select_rows(np.r_[:9, 50:60, 100:130]), 0),
        (X, select_rows(np.r_[:1, 50:52, 100:130]), 1),
        (X, WEIGHTS * (Y > 0), 0),
        (np.c_[X[:, :3], X[:, :3].sum(axis=1)], WEIGHTS, 0),
        (CONSTANT_IN_ONE_CLASS, WEIGHTS, 0),
    ],
    ids=["counts", "fractions", "threshold", "one row", "absent", "redundant", "singular"],
)
def test_closed_form_leave_one_out_equals_refitting(procedure, x, weights, refit_count):
    sample = jd.Sample(x, Y, weights=weights)
    codes, scores = procedure.score_leave_one_out(sample)
    assert ((codes < 0) & (weights > 0)).sum() == refit_count
    for row in np.flatnonzero((codes >= 0) & (weights > 0))[::3]:
        fit = fit_ignoring_warnings(
            procedure, x, Y, weights=sample.weights * (np.arange(150) != row)
        )
        assert_allclose(softmax(scores[row]), fit.predict_proba(x)[row], atol=1e-10)
        assert codes[row] == fit.predict(x)[row]


def test_a_row_that_alone_makes_its_class_regular_is_refitted():
    x = CONSTANT_IN_ONE_CLASS + select_rows([7])[:, None]
    codes, _ = jd.QDA().score_leave_one_out(jd.Sample(x, Y))
    assert np.flatnonzero(codes < 0).tolist() == [7]


def test_the_population_fit_is_the_bayes_rule_with_no_first_order_influence():
    bayes_error = jd.error_rate(jd.bayes_rule(MODEL), MODEL)
    assert jd.error_rate(jd.QDA().fit(MODEL), MODEL) == pytest.approx(bayes_error)
    point = np.array([[2.0, -1.0]])
    assert_allclose(jd.influence(jd.QDA(), MODEL, point, [1]), 0, atol=1e-7)
    offset = point[0] - MODEL.means[1]
    influence = jd.influence(jd.QDA(), MODEL, point, [1], of=lambda fit: fit.covariances[1])
    assert_allclose(influence[0], (np.outer(offset, offset) - MODEL.covariances[1]) / 0.6)


def test_excess_error_matches_simulation():
    simulation = jd.simulate(jd.QDA(), MODEL, 1000, 400)
    excess = simulation.mean - jd.error_rate(jd.bayes_rule(MODEL), MODEL)
    assert jd.excess_error(jd.QDA(), MODEL) == pytest.approx(1000 * excess, rel=0.12)


def test_empirical_influence_matches_finite_differences():
    procedure, step = jd.QDA(pooling=0.3), 1e-4

    def get_statistic(fit):
        return fit.rule.intercept[1] - fit.rule.intercept[2]

    # The total weight is held fixed, as the divisors depend on it.
    direction = select_rows([70]) - (WEIGHTS + 1) / (WEIGHTS + 1).sum()
    upper, lower = (
        get_statistic(procedure.fit(X, Y, weights=WEIGHTS + 1 + sign * step * direction))
        for sign in (1, -1)
    )
    influence = jd.empirical_influence(procedure, X, Y, of=get_statistic, weights=WEIGHTS + 1)
    assert influence[70] == pytest.approx((WEIGHTS + 1).sum() * (upper - lower) / (2 * step))


def test_only_the_invalid_pooling_fails_under_vmap():
    fits = jax.vmap(lambda share: jd.QDA(pooling=share).fit(X, Y))(np.array([0.3, 2.0]))
    assert fits.status.tolist() == [jd.Status.OK, jd.Status.BAD_SETTING]
    assert_allclose(fits.covariances[0], jd.QDA(pooling=0.3).fit(X, Y).covariances, atol=1e-5)
    assert np.isnan(fits.rule.factors[1]).all()


def test_a_sharded_fit_equals_the_fit_on_one_device():
    x, y = X[2:].astype(np.float32), Y[2:].astype(np.int32)
    sharding = jax.NamedSharding(make_cpu_mesh((4,), ("rows",)), jax.P("rows"))
    fit = jd.QDA().fit(jax.device_put(x, sharding), y)
    assert_allclose(fit.covariances, jd.QDA().fit(X[2:], y).covariances, atol=1e-5)


def test_replace_keeps_the_other_settings():
    procedure = jd.QDA(priors={0: 0.2, 1: 0.3, 2: 0.5}, pooling=0.5).replace(shrinkage=0.1)
    fit = procedure.fit(X, Y)
    assert_allclose([*fit.priors, fit.pooling[0], fit.shrinkage], [0.2, 0.3, 0.5, 0.5, 0.1])


@pytest.mark.parametrize(
    ("options", "x", "y", "message"),
    [
        ({"pooling": 2}, X, Y, "pooling must be a share from 0 to 1, got 2"),
        ({"estimator": jd.MCD(), "missing": "marginalize"}, X, Y, "needs complete rows"),
        ({"estimator": jd.MCD()}, X[:53], Y[:53], "the class 1 has 3"),
        ({}, X, Y * 0, "QDA needs at least two classes"),
        ({}, X[:3], [0, 1, 2], "Every class has one row"),
        ({}, np.zeros((4, 9000)), [0, 0, 1, 1], "QDA stores at most"),
    ],
)
def test_qda_rejects_invalid_input(options, x, y, message):
    with pytest.raises(ValueError, match=message):
        jd.QDA(**options).fit(x, y)


def test_covariances_of_many_rows_match_numpy():
    random = np.random.default_rng(0)
    y = random.integers(5, size=5000)
    x = 1e6 + random.normal(size=(5000, 10)) * (1 + y[:, None])
    expected = [np.cov(x[y == code].T) for code in range(5)]
    assert_allclose(jd.QDA().fit(x, y).covariances, expected, atol=1e-9)


def test_factors_equal_dummies_and_dropped_rows_equal_deleted_rows():
    is_odd, is_complete = np.arange(150) % 2, np.arange(150) % 7 > 0
    frame = pd.DataFrame(X[:, :3], columns=list("abc")).assign(kind=np.array(["u", "v"])[is_odd])
    fit = jd.QDA(missing="drop").fit(frame.assign(b=frame["b"].where(is_complete)), Y)
    expected = compute_posteriors(np.c_[X[:, :3], is_odd], is_complete * 1.0, 0)
    assert_allclose(fit.predict_proba(frame), expected, atol=1e-10)
    assert fit.to_frame().columns.tolist() == ["prior", "a", "b", "c", "kind[v]"]


def test_marginalize_maximises_the_likelihood_and_predicts_from_the_observed_cells():
    x = np.where(np.random.default_rng(0).random((150, 2)) < 0.15, np.nan, X[:, :2])
    x[np.isnan(x).all(axis=1), 0] = 6

    def compute_log_densities(rows, mean, covariance):
        densities = np.zeros(len(rows))
        for pattern in ([True, True], [True, False], [False, True]):
            has_pattern = (np.isfinite(rows) == pattern).all(axis=1)
            marginal = multivariate_normal(mean[pattern], covariance[np.ix_(pattern, pattern)])
            densities[has_pattern] = marginal.logpdf(rows[has_pattern][:, pattern])
        return densities

    def unpack(point):
        factor = np.array([[point[2], 0], point[3:]])
        return point[:2], factor @ factor.T

    procedure = jd.QDA(missing="marginalize")
    fit = procedure.fit(x, Y)
    optimum = minimize(
        lambda point: -compute_log_densities(x[Y == 1], *unpack(point)).sum(), [6, 3, 0.5, 0, 0.3]
    )
    mean, covariance = unpack(optimum.x)
    assert_allclose(fit.means[1], mean, atol=1e-6)
    assert_allclose(fit.covariances[1], covariance * 50 / 49, atol=1e-6)
    scores = [
        compute_log_densities(x, *pair) for pair in zip(fit.means, fit.covariances, strict=True)
    ]
    assert_allclose(fit.predict_proba(x), softmax(scores, axis=0).T, atol=1e-9)
    with jax.enable_x64(True):
        residuals = procedure.equations(fit.params, jd.Sample(x, Y, missing="marginalize"))
    assert max(abs(np.asarray(leaf)).max() for leaf in jax.tree.leaves(residuals)) < 1e-9


def test_a_robust_estimator_is_fitted_to_each_class_and_resists_outliers():
    x = X + 9999 * select_rows([3, 60, 61])[:, None] * np.eye(4)[2]
    fit = jd.QDA(estimator=jd.MCD()).fit(x, Y)
    expected = jd.MCD().fit(x, weights=Y == 1)
    assert_allclose(fit.covariances[1], expected.covariance)
    assert_allclose(fit.distances[Y == 1], expected.distances[Y == 1])
    assert fit.outliers[[3, 60, 61]].all()
    assert (fit.predict(X) != Y).mean() <= 0.03 < (jd.QDA().fit(x, Y).predict(X) != Y).mean()


def test_robust_qda_is_consistent_at_a_model_with_bounded_influence():
    procedure = jd.QDA(estimator=jd.SEstimator())
    model = jd.GaussianMixture([0, 2], variances=[1, 3])
    assert_allclose(procedure.fit(model).covariances.ravel(), [1, 3], rtol=1e-6)
    influence = jd.influence(procedure, model, [50, 500], [0, 0], of=lambda fit: fit.covariances)
    assert_allclose(influence[0], influence[1], atol=1e-6)
    assert influence[0, 0, 0, 0] > 0
