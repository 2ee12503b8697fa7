"""Indexes, column names, class names and category order decide how arguments are matched."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.stats import norm
from sklearn.datasets import load_iris

import jaxdiscrim as jd
from jaxdiscrim import sklearn as estimators

X, Y = load_iris(return_X_y=True, as_frame=True)
REVERSED_COLUMNS = list(X.columns[::-1])
ONES = pd.Series(1.0, X.index)


def shuffle_rows(value):
    return value.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: jd.LDA().fit(X, shuffle_rows(Y)), "y"),
        (lambda: jd.Logistic().fit(X.sort_values(REVERSED_COLUMNS), Y), "y"),
        (lambda: jd.Stepwise().fit(X.set_axis(X.index + 9), shuffle_rows(Y)), "y"),
        (lambda: jd.TrimmedKMeans(3).fit(X, weights=shuffle_rows(ONES)), "weights"),
        (lambda: jd.LDA().fit(X.to_numpy(), Y, weights=shuffle_rows(ONES)), "weights"),
        (lambda: jd.cross_validate(jd.LDA(), X, Y, groups=shuffle_rows(Y)), "groups"),
        (lambda: jd.bootstrap(jd.LDA(), X, shuffle_rows(Y)), "y"),
        (lambda: jd.Sample(X[::2], Y[1::2]), "y"),
        (lambda: jd.estimate_means(X, shuffle_rows(Y), sigma=np.eye(4)), "y"),
        (lambda: jd.sample_size(pilot=(X[:100], shuffle_rows(Y[:100])), excess=0.01), "y"),
        (lambda: estimators.LDA().fit(X, shuffle_rows(Y)), "y"),
        (lambda: estimators.LDA().fit(X, Y).score(X, shuffle_rows(Y)), "y"),
        (lambda: estimators.TClust().fit(X, sample_weight=shuffle_rows(ONES)), "weights"),
    ],
)
def test_indexes_that_differ_are_refused(call, name):
    with pytest.raises(ValueError, match=f"{name} have different pandas indexes"):
        call()


def test_equal_and_default_indexes_match_by_position():
    expected = jd.LDA().fit(X.to_numpy(), Y.to_numpy()).means
    for x, y in (shuffle_rows(X), shuffle_rows(Y)), (X.set_axis(X.index * 2 + 7), Y):
        np.testing.assert_allclose(jd.LDA().fit(x, y).means, expected, rtol=1e-13)


@pytest.mark.parametrize("convert", [lambda row: row, dict], ids=["series", "dict"])
def test_rows_are_matched_by_name(convert):
    rows = [convert(X.loc[index, REVERSED_COLUMNS]) for index in (0, 70, 149)]
    fit = jd.LDA().fit(X, Y)
    expected = fit.predict_proba(X.to_numpy()[[0, 70, 149]])
    np.testing.assert_array_equal(fit.predict_proba(rows), expected)
    np.testing.assert_array_equal(estimators.LDA().fit(X, Y).predict_proba(rows), expected)
    with pytest.raises(ValueError, match="petal width"):
        fit.predict([convert(X.iloc[0, :3])])


def test_matrices_in_settings_are_matched_by_name():
    covariance = X.cov()
    expected = jd.LDA(covariance=covariance.to_numpy()).fit(X, Y).rule.coef
    for frame in covariance.loc[REVERSED_COLUMNS, REVERSED_COLUMNS], covariance[REVERSED_COLUMNS]:
        np.testing.assert_array_equal(jd.LDA(covariance=frame).fit(X, Y).rule.coef, expected)
    init = X.iloc[[0, 70, 149]]
    fits = [
        jd.TrimmedKMeans(3, init=each).fit(X) for each in (init.to_numpy(), init[REVERSED_COLUMNS])
    ]
    np.testing.assert_array_equal(*(fit.centers for fit in fits))


def test_models_and_studies_are_matched_by_name():
    means, covariance = X.groupby(Y).mean(), X.cov()
    backwards = covariance.loc[REVERSED_COLUMNS, REVERSED_COLUMNS]
    fit = jd.LDA().fit(X, Y)
    expected = jd.error_rate(fit, jd.GaussianMixture(means.values, covariances=covariance.values))
    for frames in (means, backwards), (means[REVERSED_COLUMNS], covariance):
        model = jd.GaussianMixture(frames[0], covariances=frames[1])
        assert jd.error_rate(fit, model) == pytest.approx(expected, rel=1e-9)
    mu = means.loc[2] - means.loc[1]
    distance = np.sqrt(mu @ np.linalg.solve(covariance, mu))
    assert jd.Study(mu, backwards).bayes_error == pytest.approx(norm.cdf(-distance / 2))


@pytest.mark.parametrize("labels", [("control", "case"), ("a", "b"), (7, 3)])
def test_named_models_match_the_classes_of_a_fit(labels):
    fit = jd.LDA().fit([-2, -1, 1, 2], np.repeat(labels, 2))
    model = jd.GaussianMixture([-1.5, 1.5], labels=labels)
    assert jd.error_rate(fit, model) == pytest.approx(norm.cdf(-1.5))
    assert jd.bayes_rule(model).predict([-1, 1]).tolist() == list(labels)
    assert jd.LDA().fit(model.draw(0, 40)).predict([-2, 2]).tolist() == list(labels)
    contaminated = jd.Contaminated(model, [-9.0], 0.1, y=labels[1])
    assert jd.error_rate(fit, contaminated) == pytest.approx(0.9 * norm.cdf(-1.5) + 0.1)


def test_only_numeric_labels_match_an_unnamed_model():
    model = jd.GaussianMixture([-1.5, 1.5])
    for labels in (False, True), (-1, 1), (2.5, 10):
        fit = jd.LDA().fit([-2, -1, 1, 2], np.repeat(labels, 2), classes=labels[::-1])
        assert jd.error_rate(fit, model) == pytest.approx(norm.cdf(-1.5))
    with pytest.raises(ValueError, match=r"does not name its own.*labels="):
        jd.error_rate(jd.LDA().fit([-2, -1, 1, 2], ["control"] * 2 + ["case"] * 2), model)


ORDER = ["control", "case"]
VALUES = ["control", "control", "case", "case"]


@pytest.mark.parametrize(
    "y",
    [
        pd.Categorical(VALUES, ORDER),
        pd.Series(VALUES, dtype=pd.CategoricalDtype(ORDER, ordered=True)),
        pl.Series(VALUES, dtype=pl.Enum(ORDER)),
    ],
    ids=["Categorical", "ordered", "Enum"],
)
def test_positional_settings_are_refused_if_the_declared_order_is_not_sorted(y):
    x = [-2, -1, 1, 2]
    for procedure in jd.LDA(priors=[0.9, 0.1]), jd.RobustLDA(priors=[0.9, 0.1]):
        with pytest.raises(ValueError, match=r"priors is given by position.*mapping"):
            procedure.fit(x, y)
    with pytest.raises(ValueError, match="by position"):
        jd.sample_size(pilot=(x, y), excess=0.01, prior1=0.1)
    with pytest.raises(ValueError, match="by position"):
        jd.score_bounds(np.eye(2)[[0, 0, 1, 1]], y)
    fit = jd.LDA(priors={"control": 0.9, "case": 0.1}).fit(x, y)
    assert dict(zip(fit.classes, fit.priors, strict=True)) == {"case": 0.1, "control": 0.9}
    assert fit.classes.tolist() == sorted(ORDER)
    assert jd.LDA(priors=[0.9, 0.1]).fit(x, y, classes=ORDER).classes.tolist() == ORDER
