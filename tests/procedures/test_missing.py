"""`missing="drop"` against complete rows, and `missing="marginalize"` against SciPy's densities."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec
from scipy.optimize import minimize
from scipy.special import softmax
from scipy.stats import multivariate_normal

import jaxdiscrim as jd
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._procedures.covariance.incomplete import estimate_by_em

N, P = 120, 5
RNG = np.random.default_rng(1)
CODES = np.arange(N) % 2
COMPLETE = RNG.normal(size=(N, P)) @ (np.eye(P) + 0.4) + 1.5 * CODES[:, None] * [1, 0, -1, 0, 1]
X = np.where(RNG.random((N, P)) < 0.15, np.nan, COMPLETE)
IS_KEPT = ~np.isnan(X).any(axis=1)
FRAME = pd.DataFrame(
    X, index=pd.Index(np.arange(N)[::-1] + 500, name="case"), columns=list("abcde")
)
MARGINAL_LDA = jd.LDA(missing="marginalize")


@pytest.fixture(scope="module")
def marginal_fit():
    return MARGINAL_LDA.fit(X, CODES)


def compute_log_densities(x, means, covariances):
    """The log density of each row's observed cells in each class, by pattern of missing cells."""
    densities, is_observed = np.zeros((len(x), len(means))), ~np.isnan(x)
    for pattern in np.unique(is_observed[is_observed.any(axis=1)], axis=0):
        rows = (is_observed == pattern).all(axis=1)
        for code, (mean, covariance) in enumerate(zip(means, covariances, strict=True)):
            density = multivariate_normal(mean[pattern], covariance[pattern][:, pattern])
            densities[rows, code] = density.logpdf(x[rows][:, pattern])
    return densities


def maximize_likelihood(x, codes, class_count):
    """The means and pooled covariance, by BFGS on the likelihood of the observed cells."""
    p = x.shape[1]
    is_observed = ~np.isnan(x)

    def unpack(point):
        factor = point[class_count * p :].reshape(p, p)
        return point[: class_count * p].reshape(-1, p), factor @ factor.T

    def compute_loss_and_gradient(point):
        means, covariance = unpack(point)
        pairs = is_observed[:, None] & is_observed[..., None]
        padded = np.where(pairs, covariance, np.eye(p))
        inverses, offsets = np.linalg.inv(padded) * pairs, np.nan_to_num(x - means[codes])
        products = np.einsum("nij,nj->ni", inverses, offsets)
        loss = np.linalg.slogdet(padded)[1].sum() + (products * offsets).sum()
        slopes = 2 * (inverses.sum(axis=0) - products.T @ products) @ point[-p * p :].reshape(p, p)
        return loss, np.r_[-2 * (np.eye(class_count)[codes].T @ products).ravel(), slopes.ravel()]

    start = np.r_[np.zeros(class_count * p), np.eye(p).ravel()]
    return unpack(minimize(compute_loss_and_gradient, start, jac=True, tol=1e-10).x)


def test_default_error_names_the_options():
    with pytest.raises(ValueError, match=r'missing="drop".*missing="marginalize"'):
        jd.LDA().fit(X, CODES)
    with pytest.raises(ValueError, match='Logistic does not take missing="marginalize"'):
        jd.Logistic(missing="marginalize")
    with pytest.raises(ValueError, match="missing must be one of"):
        jd.LDA(missing="omit")
    with pytest.raises(ValueError, match="infinite value in row 0"):
        jd.LDA(missing="drop").fit(np.r_[[[np.inf] * P], X[1:]], CODES)
    with pytest.raises(ValueError, match=r"drops all 120 rows.*'f'"):
        jd.LDA(missing="drop").fit(FRAME.assign(f=np.nan), CODES)
    with pytest.raises(ValueError, match="'f' of x is missing in every row of the class 1"):
        MARGINAL_LDA.fit(FRAME.assign(f=np.where(CODES, np.nan, 1)), CODES)


@pytest.mark.parametrize("make", [jd.LDA, jd.Logistic, jd.IndicatorRegression, jd.Stepwise])
def test_drop_equals_the_fit_to_complete_rows(make):
    fit, expected = make(missing="drop").fit(X, CODES), make().fit(X[IS_KEPT], CODES[IS_KEPT])
    np.testing.assert_array_equal(fit.rule.coef, expected.rule.coef)
    np.testing.assert_array_equal(fit.dropped, ~IS_KEPT)
    assert f"{(~IS_KEPT).sum()} of 120 rows were dropped" in str(fit)
    is_usable = ~np.isnan(X[:, list(getattr(fit, "features", range(P)))]).any(axis=1)
    np.testing.assert_array_equal(
        fit.predict(X), np.where(is_usable, expected.predict(COMPLETE), -1)
    )
    assert repr(make(missing="drop").replace()).endswith("missing='drop')")


def test_drop_keeps_row_results_aligned_with_the_index():
    fit, expected = (
        jd.TrimmedKMeans(2, missing="drop").fit(FRAME),
        jd.TrimmedKMeans(2).fit(X[IS_KEPT]),
    )
    frame = pickle.loads(pickle.dumps(fit)).to_frame()
    pd.testing.assert_index_equal(frame.index, FRAME.index)
    np.testing.assert_array_equal(frame["labels"][IS_KEPT], expected.labels)
    assert (frame["labels"][frame["dropped"]] == -1).all()
    np.testing.assert_array_equal(fit.predict(FRAME), fit.labels)
    assert fit.score(FRAME) == pytest.approx(-expected.inertia)
    np.testing.assert_array_equal(fit.to_frame("classes")[list("abcde")], expected.centers)


def test_class_tables_have_names():
    labels = np.array(["low", "high"])[CODES]
    frame = jd.LDA(missing="drop").fit(FRAME, labels).to_frame()
    expected = FRAME[IS_KEPT].groupby(labels[IS_KEPT]).mean()
    np.testing.assert_allclose(frame.loc[["high", "low"], list("abcde")], expected)
    fit = jd.Logistic(missing="drop").fit(FRAME, labels)
    table = fit.to_frame()
    scores = table["intercept"].to_numpy() + COMPLETE @ table[list("abcde")].T.to_numpy()
    np.testing.assert_allclose(softmax(scores, axis=1), fit.predict_proba(COMPLETE))


def test_drop_removes_missing_labels_and_the_classes_and_levels_of_dropped_rows():
    labels = np.where(IS_KEPT, np.array(["a", "b"], object)[CODES], "c")
    rows = np.flatnonzero(IS_KEPT)
    labels[rows[:3]] = None, " ", np.nan
    table = FRAME.assign(
        site=np.where(IS_KEPT, np.array(["p", "q", "q"])[np.arange(N) % 3], "gone")
    )
    sample = jd.Sample(table, labels, missing="drop")
    actual, expected = (
        sample.remove_dropped_rows(),
        jd.Sample(table.iloc[rows[3:]], labels[rows[3:]]),
    )
    assert (actual.classes, actual.columns) == (expected.classes, expected.columns)
    np.testing.assert_array_equal(np.c_[actual.x, actual.y], np.c_[expected.x, expected.y])
    for copy in (sample.reweighted(np.ones(N)), sample.replace(weights=np.ones(N))):
        np.testing.assert_array_equal(copy.weights > 0, ~sample.dropped)


def test_dropped_prediction_is_none_if_minus_one_is_a_label():
    predictions = jd.LDA(missing="drop").fit(X, 2 * CODES - 1).predict(X)
    assert set(predictions[~IS_KEPT]) == {None}


def test_drop_in_analyses_equals_complete_rows():
    procedure, complete = jd.LDA(missing="drop"), (jd.LDA(), X[IS_KEPT], CODES[IS_KEPT])
    result, expected = (
        jd.cross_validate(procedure, X, CODES, folds=3),
        jd.cross_validate(*complete, folds=3),
    )
    assert result.error == expected.error
    np.testing.assert_array_equal(result.codes[IS_KEPT], expected.codes)
    np.testing.assert_allclose(
        jd.standard_errors(procedure, X, CODES), jd.standard_errors(*complete)
    )
    np.testing.assert_array_equal(
        jd.bootstrap(procedure, X, CODES, n_replicates=4).values,
        jd.bootstrap(*complete, n_replicates=4).values,
    )
    fit = procedure.fit(X, CODES)
    test = jd.Sample(X, CODES, missing="drop")
    assert jd.error_rate(fit, test) == pytest.approx((fit.predict(X) != CODES)[IS_KEPT].mean())


@pytest.mark.parametrize("missing", ["drop", "marginalize"])
def test_traced_and_sharded_fits_equal_the_eager_fit(missing):
    procedure = jd.LDA(missing=missing)
    expected = procedure.fit(X, CODES).predict_proba(X)
    traced = jax.jit(lambda x: procedure.fit(x, CODES).predict_proba(x))(X)
    np.testing.assert_allclose(traced, expected, atol=1e-4)
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    sharded = jax.device_put(X.astype(np.float32), NamedSharding(mesh, PartitionSpec("rows")))
    np.testing.assert_allclose(
        procedure.fit(sharded, CODES).predict_proba(sharded), expected, atol=1e-4
    )


def test_em_equals_direct_maximization(marginal_fit):
    means, covariance = maximize_likelihood(X, CODES, 2)
    np.testing.assert_allclose(marginal_fit.means, means, atol=1e-7)
    np.testing.assert_allclose(marginal_fit.covariance * (N - 2) / N, covariance, atol=1e-7)
    estimate = with_working_dtype(jax.jit(estimate_by_em))(
        jd.Sample(X, CODES, missing="marginalize")
    )
    for code in (0, 1):
        means, covariance = maximize_likelihood(X[code == CODES], np.zeros(N // 2, int), 1)
        np.testing.assert_allclose(estimate.means[code], means[0], atol=1e-7)
        np.testing.assert_allclose(estimate.covariances[code], covariance, atol=1e-7)


def test_known_covariance_gives_generalized_least_squares_means():
    covariance = np.eye(P) + 0.5
    is_observed = ~np.isnan(X[CODES == 0])
    pairs = is_observed[:, None] & is_observed[..., None]
    inverses = np.linalg.inv(np.where(pairs, covariance, np.eye(P))) * pairs
    totals = np.einsum("nij,nj->i", inverses, np.nan_to_num(X[CODES == 0]))
    fit = MARGINAL_LDA.replace(covariance=covariance).fit(X, CODES)
    np.testing.assert_allclose(
        fit.means[0], np.linalg.solve(inverses.sum(axis=0), totals), atol=1e-9
    )


@given(seed=st.integers(0, 10**6), share=st.sampled_from([0.0, 0.1, 0.5, 0.9]))
def test_posteriors_come_from_the_observed_cells(marginal_fit, seed, share):
    x = np.where(np.random.default_rng(seed).random((N, P)) < share, np.nan, COMPLETE)
    densities = compute_log_densities(x, marginal_fit.means, [marginal_fit.covariance] * 2)
    expected = softmax(densities + np.log(marginal_fit.priors), axis=1)
    np.testing.assert_allclose(marginal_fit.predict_proba(x), expected, atol=1e-12)


def test_costs_apply_to_incomplete_rows():
    costs = np.array([[0, 1, 9], [2, 0, 1], [7, 3, 0.0]])
    for matrix in (costs, (1 - np.eye(3)) * [[1], [3], [2]]):
        fit = MARGINAL_LDA.replace(costs=matrix).fit(X, np.arange(N) % 3)
        np.testing.assert_array_equal(
            fit.predict(X), (fit.predict_proba(X) @ matrix).argmin(axis=1)
        )


def test_transform_is_the_conditional_expectation(marginal_fit):
    row = np.array([[0.5, np.nan, -1.0, np.nan, 2.0]])
    means, covariance, seen = marginal_fit.means, marginal_fit.covariance, ~np.isnan(row[0])
    slopes = np.linalg.solve(covariance[seen][:, seen], covariance[seen])
    imputed = marginal_fit.predict_proba(row) @ (means + (row - means)[:, seen] @ slopes)
    np.testing.assert_allclose(marginal_fit.transform(row), marginal_fit.transform(imputed))


def test_complete_data_give_plain_lda():
    expected = jd.LDA().fit(COMPLETE, CODES).predict_proba(COMPLETE)
    np.testing.assert_allclose(MARGINAL_LDA.fit(COMPLETE, CODES).predict_proba(COMPLETE), expected)


def test_units_do_not_matter(marginal_fit):
    x = X * [1e9, 1, 1e-6, 1, 1] + [0, 1e8, 0, 0, 0]
    actual = MARGINAL_LDA.fit(x, CODES).predict_proba(x)
    np.testing.assert_allclose(actual, marginal_fit.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("extra", [np.where(IS_KEPT, 0.1, np.nan), 2 * X[:, 0] + 1])
def test_constant_and_redundant_columns_are_ignored(marginal_fit, extra):
    x = np.c_[X, extra]
    actual = MARGINAL_LDA.fit(x, CODES).predict_proba(x)
    np.testing.assert_allclose(actual, marginal_fit.predict_proba(X), atol=1e-6)


def test_column_equal_to_the_class_separates_where_it_is_observed(marginal_fit):
    x = np.c_[X, np.where(IS_KEPT, CODES, np.nan)]
    actual = MARGINAL_LDA.fit(x, CODES).predict_proba(x)
    expected = np.where(IS_KEPT[:, None], np.eye(2)[CODES], marginal_fit.predict_proba(X))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_derivatives_match_refits_with_perturbed_weights():
    def compute_mean(weights):
        return MARGINAL_LDA.fit(X, CODES, weights=weights).means[1, 2]

    row, weights = np.flatnonzero(~IS_KEPT)[0], np.full(N, 2.0)
    step = 1e-3 * (np.arange(N) == row)
    expected = (compute_mean(weights + step) - compute_mean(weights - step)) / 2e-3
    with jax.enable_x64(True):
        assert jax.grad(compute_mean)(jnp.asarray(weights))[row] == pytest.approx(
            expected, rel=1e-5
        )
    influence = jd.empirical_influence(MARGINAL_LDA, X, CODES, of=lambda fit: fit.means[1, 2])
    assert influence[row] == pytest.approx(2 * N * expected, rel=1e-5)


def test_cross_validation_equals_refits():
    result = jd.cross_validate(MARGINAL_LDA, X, CODES, folds=3)
    for fold in range(3):
        is_held_out = result.folds == fold
        fit = MARGINAL_LDA.fit(X[~is_held_out], CODES[~is_held_out])
        np.testing.assert_array_equal(result.codes[is_held_out], fit.predict(X)[is_held_out])


def test_memory_per_row_does_not_depend_on_the_patterns():
    def measure_temporary_bytes(row_count):
        def fit_and_predict(x, y):
            return MARGINAL_LDA.fit(x, y, classes=range(3)).predict_proba(x)

        shapes = (
            jax.ShapeDtypeStruct((row_count, 30), "float32"),
            jax.ShapeDtypeStruct((row_count,), "int32"),
        )
        return (
            jax.jit(fit_and_predict).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
        )

    # The program is compiled for any patterns, so this bounds the case of one pattern per row.
    assert measure_temporary_bytes(1_000_000) < 5 * 1_000_000 * 30 * 4


def compute_observed_costs(x, centers):
    return x.shape[1] * np.nanmean((x[:, None] - centers) ** 2, axis=2)


def test_kmeans_over_observed_columns_equals_brute_force():
    x = np.array(
        [[0, 0], [1, np.nan], [np.nan, 1], [9, 8], [np.nan, 9], [7, 7], [8, np.nan], [50, np.nan]]
    )
    cell_weights = 2 * ~np.isnan(x) / (~np.isnan(x)).sum(axis=1, keepdims=True)
    best_inertia = np.inf
    for trimmed, labels in itertools.product(range(8), itertools.product(range(2), repeat=7)):
        members = np.insert(np.eye(2)[list(labels)], trimmed, 0, axis=0).T
        centers = (
            members @ (cell_weights * np.nan_to_num(x)) / np.maximum(members @ cell_weights, 1e-9)
        )
        best_inertia = min(best_inertia, (members.T * compute_observed_costs(x, centers)).sum())
    rows = np.r_[x, [[np.nan, np.nan]]]
    fit = jd.TrimmedKMeans(2, n_trimmed=1, missing="marginalize").fit(rows)
    assert fit.inertia == pytest.approx(best_inertia)
    assert fit.labels.tolist() == fit.predict(rows).tolist() == [0, 0, 0, 1, 1, 1, 1, -1, -1]
    assert fit.rule.predict(rows).tolist() == [0, 0, 0, 1, 1, 1, 1, 1, -1]
    assert fit.n_dropped == 1
    assert fit.score(rows) == pytest.approx(-best_inertia)
    rows[:8] = np.c_[[np.nan] * 3 + [9, 8, 7, 8, 50], [0, 0.5, 1, 8, 9, 7, 8, 50]]
    with pytest.warns(jd.FitWarning, match="no observed cell in column 0"):
        jd.TrimmedKMeans(2, n_trimmed=1, missing="marginalize").fit(rows)


def test_kmeans_recovers_clusters_from_many_incomplete_rows():
    rng = np.random.default_rng(0)
    centers, labels = 6 * np.eye(3, 6) + 6 * np.eye(3, 6, 3) + 1e6, np.arange(6000) % 3
    x = centers[labels] + rng.normal(size=(6000, 6))
    x[:100] += 1e9
    x[:, 1:][rng.random((6000, 5)) < 0.4] = np.nan
    procedure = jd.TrimmedKMeans(3, 0.02, missing="marginalize")
    fit = procedure.fit(x)
    order = compute_observed_costs(centers, fit.centers).argmin(axis=1)
    np.testing.assert_allclose(fit.centers[order], centers, rtol=0, atol=0.15)
    costs = compute_observed_costs(x, fit.centers)
    assert fit.inertia == pytest.approx(np.sort(costs.min(axis=1))[:-120].sum())
    with pytest.raises(ValueError, match="no estimating equations"):
        jd.standard_errors(procedure, x)
    with pytest.raises(ValueError, match="choose_clusters needs complete rows"):
        jd.choose_clusters(procedure, x)


def test_kmeans_gradient_holds_the_assignments_fixed():
    def compute_center(x):
        procedure = jd.TrimmedKMeans(2, 0, init=[[0, 0], [9, 9]], missing="marginalize")
        return procedure.fit(x).centers[0, 0]

    gradient = jax.grad(compute_center)(jnp.array([[0, 0], [1, np.nan], [np.nan, 1], [9, 8]]))
    np.testing.assert_allclose(gradient, [[1 / 3, 0], [2 / 3, 0], [0, 0], [0, 0]], atol=1e-6)
