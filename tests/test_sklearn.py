import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxdiscrim as jd
import jaxdiscrim.sklearn as js
from tests.datasets import make_blobs
from tests.procedures.oracles import X, Y

ESTIMATORS = [getattr(js, name)() for name in js.__all__]


def get_expected_failures(estimator):
    if "random_state" not in estimator.get_params() or isinstance(estimator, js.QDA):
        return {}
    failures = {"check_sample_weight_equivalence_on_dense_data": "The starts are random."}
    if isinstance(estimator, js.MCD | js.SEstimator):
        reason = "It expects outliers in blobs that lie wholly within the 97.5% ellipsoid."
        failures |= dict.fromkeys(["check_outliers_fit_predict", "check_outliers_train"], reason)
    return failures


# The checks' small data sets trigger warnings, such as separated classes and missed targets.
@pytest.mark.filterwarnings("ignore::jaxdiscrim.FitWarning")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=get_expected_failures)
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_estimator_defaults_equal_procedure_defaults(estimator):
    settings, procedure = estimator._get_settings(), getattr(jd, type(estimator).__name__)
    required = {"n_clusters": 2} if "n_clusters" in settings else {}
    np.testing.assert_equal(
        jax.tree.flatten(procedure(**settings)), jax.tree.flatten(procedure(**required))
    )


def test_pipeline_fits_a_frame_and_keeps_column_names():
    x, y = load_iris(return_X_y=True, as_frame=True)
    y = y.map(dict(enumerate(["setosa", "versicolor", "virginica"])))
    ours = make_pipeline(StandardScaler(), js.LDA()).set_output(transform="pandas").fit(x, y)
    peer = LinearDiscriminantAnalysis().fit(x, y)
    np.testing.assert_array_equal(ours.predict(x), peer.predict(x))
    assert isinstance(ours.transform(x), pd.DataFrame)
    assert ours[-1].result_.columns == tuple(x.columns)


def test_grid_search_has_a_bounded_compilation_count(caplog):
    x, _ = make_blobs(203)
    search = GridSearchCV(js.TrimmedKMeans(3), {"alpha": [0, 0.05, 0.1, 0.15, 0.2]}, cv=10)
    with jax.log_compiles():
        search.fit(x)
        first, n_arrays = caplog.text.count("Compiling "), len(jax.live_arrays())
        search.fit(x)
    # Two sizes of training set and of test set, and the refit.
    assert 1 <= first == caplog.text.count("Compiling ") <= 5
    assert len(jax.live_arrays()) <= n_arrays


@pytest.mark.parametrize("name", ["LDA", "RobustLDA", "IndicatorRegression", "Stepwise"])
@pytest.mark.parametrize("y", [Y, Y > 1], ids=["three classes", "two classes"])
@pytest.mark.filterwarnings("ignore::jaxdiscrim.FitWarning")
def test_coefficients_reproduce_the_decision_function(name, y):
    estimator = getattr(js, name)().fit(X, y)
    scores = X @ estimator.coef_.T + estimator.intercept_
    assert_allclose(scores.squeeze(), estimator.decision_function(X), atol=1e-9)


@pytest.mark.parametrize("y", [Y, Y > 1], ids=["three classes", "two classes"])
def test_logistic_coefficients_match_scikit_learn(y):
    x = X + np.random.default_rng(0).normal(size=X.shape)
    ours = js.Logistic().fit(x, y)
    peer = LogisticRegression(alpha=0, solver="newton-cg", tol=1e-12).fit(x, y)
    assert_allclose(ours.coef_, peer.coef_, atol=1e-6)
    assert_allclose(ours.intercept_, peer.intercept_, atol=1e-6)
    assert_allclose(ours.predict_log_proba(x), peer.predict_log_proba(x), atol=1e-6)


@pytest.mark.parametrize("estimator", [js.LDA(), js.Logistic(penalty=0.01)], ids=repr)
def test_feature_selectors_find_the_informative_columns(estimator):
    x = np.random.default_rng(0).normal(size=X.shape) + 2 * np.eye(4)[[1, 3]].sum(0) * Y[:, None]
    for selector in (RFE(estimator, n_features_to_select=2), SelectFromModel(estimator)):
        assert selector.fit(x, Y).get_support(indices=True).tolist() == [1, 3]


def test_n_components_truncates_the_discriminant_coordinates():
    ours, peer = (cls(n_components=1).fit(X, Y) for cls in (js.LDA, LinearDiscriminantAnalysis))
    assert_allclose(ours.explained_variance_ratio_, peer.explained_variance_ratio_)
    assert_allclose(ours.transform(X), (X - X.mean(axis=0)) @ ours.scalings_[:, :1], atol=1e-12)
    assert abs(np.corrcoef(ours.transform(X).T, peer.transform(X).T)[0, 1]) == pytest.approx(1)
    assert ours.get_feature_names_out().tolist() == ["lda0"]
    with pytest.raises(ValueError, match=r"n_components must be at most .* 2, got 3"):
        js.LDA(n_components=3).fit(X, Y)


def test_log_probabilities_stay_finite_where_probabilities_underflow():
    estimator = js.QDA().fit(X, Y)
    assert_allclose(np.exp(estimator.predict_log_proba(X)), estimator.predict_proba(X))
    assert estimator.predict_proba(X * 9).min() == 0
    assert np.isfinite(estimator.predict_log_proba(X * 9)).all()
    peer = QuadraticDiscriminantAnalysis().fit(X, Y)
    np.testing.assert_array_equal(estimator.predict(X), peer.predict(X))


def test_k_means_accepts_the_scikit_learn_init_and_transforms_to_distances():
    ours = js.TrimmedKMeans(3, alpha=0, init="k-means++").fit(X)
    peer = KMeans(3, init=ours.cluster_centers_, n_init=1).fit(X)
    assert_allclose(ours.transform(X), peer.transform(X))
    with pytest.raises(ValueError, match=r"init must be one of.*'random'"):
        js.TrimmedKMeans(3, init="random").fit(X)


def test_costs_change_predictions_but_not_probabilities():
    costs = [[0, 1, 1], [1, 0, 50], [1, 1, 0]]
    plain, costly = js.QDA().fit(X, Y), js.QDA(costs=costs).fit(X, Y)
    expected = (plain.predict_proba(X) @ costs).argmin(axis=1)
    assert (expected != plain.predict(X)).any()
    np.testing.assert_array_equal(costly.predict(X), expected)
    assert_allclose(costly.predict_log_proba(X), plain.predict_log_proba(X))


@pytest.mark.parametrize("estimator", [js.MCD(), js.SEstimator()], ids=repr)
def test_scatter_estimators_follow_the_conventions_of_outlier_detectors(estimator):
    x = np.random.default_rng(0).normal(size=X.shape) + 20 * (np.arange(150) < 15)[:, None]
    labels = estimator.fit_predict(x)
    precision = np.linalg.inv(estimator.covariance_)
    expected = cdist(x, estimator.location_[None], "mahalanobis", VI=precision)[:, 0] ** 2
    assert_allclose([estimator.dist_, estimator.mahalanobis(x)], [expected] * 2)
    np.testing.assert_array_equal(labels, np.where(expected > 11.143287, -1, 1))  # qchisq(.975, 4)
    np.testing.assert_array_equal(estimator.support_, estimator.decision_function(x) >= 0)
    assert (labels[:15] == -1).all()


@pytest.mark.parametrize("name", ["QDA", "RobustLDA"])
def test_a_nested_estimator_has_searchable_parameters(name):
    estimator = getattr(js, name)(estimator=js.MCD()).set_params(estimator__alpha=0.4)
    expected = getattr(jd, name)(estimator=jd.MCD(0.4)).fit(X, Y)
    assert_allclose(estimator.fit(X, Y).predict_proba(X), expected.predict_proba(X))


@pytest.mark.parametrize("missing", ["drop", "marginalize"])
def test_classifiers_take_factors_and_missing_values(missing):
    frame = pd.DataFrame(X[:, :3], columns=list("abc")).assign(kind=list("uv") * 75)
    frame.loc[::7, "b"] = np.nan
    y, is_complete = np.array(list("ABC"))[Y], frame["b"].notna()
    estimator, expected = (
        js.LDA(missing=missing).fit(frame, y),
        jd.LDA(missing=missing).fit(frame, y),
    )
    assert_allclose(estimator.predict_proba(frame.iloc[:, ::-1]), expected.predict_proba(frame))
    assert estimator.feature_names_in_.tolist() == list(frame)
    is_correct = expected.predict(frame) == y
    accuracy = is_correct[is_complete].mean() if missing == "drop" else is_correct.mean()
    assert estimator.score(frame, y) == pytest.approx(accuracy)
