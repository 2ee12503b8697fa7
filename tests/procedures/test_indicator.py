import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats.contingency import association, crosstab

import jaxdiscrim as jd
from tests.procedures.oracles import WEIGHTS, X, Y, fit_ignoring_warnings, fit_least_squares

REGRESSION = jd.IndicatorRegression()


def test_scores_and_variances_match_weighted_least_squares_and_refitting():
    fit = fit_ignoring_warnings(REGRESSION, X, Y, weights=WEIGHTS)
    scores = fit_least_squares(X, Y, WEIGHTS, 3)(X)
    left_out = [
        fit_least_squares(X, Y, WEIGHTS * (np.arange(150) != i), 3)(X[i]) for i in range(150)
    ]
    assert_allclose(fit.scores(X), scores, atol=1e-12)
    assert fit.residual_variance == pytest.approx(fit.bounds.residual_variance)
    for bounds, values in (fit.bounds, scores), (fit.left_out, np.array(left_out)):
        residuals = np.eye(3)[Y] - values
        assert_allclose(bounds.products, residuals.T * WEIGHTS @ residuals / WEIGHTS.sum())
        assert bounds.observed_error == pytest.approx(np.average(values.argmax(1) != Y, 0, WEIGHTS))


def test_rho_squared_of_dummies_is_cramers_v_squared():
    level = np.digitize(X[:, 0], [5.2, 5.9, 6.5])
    fit = fit_ignoring_warnings(REGRESSION, np.eye(4)[level], Y)
    assert fit.rho_squared == pytest.approx(association(crosstab(level, Y).count) ** 2)
    assert fit.rank == 3


def test_masked_class_warning_names_the_class_and_a_fix():
    x = np.random.default_rng(0).normal(size=(150, 4)) * [1, 0, 0, 0] + [6, 0, 0, 0] * Y[:, None]
    y = np.array(["low", "middle", "high"])[Y]
    with pytest.warns(jd.FitWarning, match=r"masks the classes \['middle'\].*use LDA"):
        assert REGRESSION.fit(x, y).bounds.observed_error > 0.2
    x[:, 1] = x[:, 0] ** 2
    assert REGRESSION.fit(x, y).bounds.observed_error < 0.03


def test_summary_shows_the_bound_and_the_leave_one_out_error():
    text = repr(REGRESSION.fit(X, Y))
    assert "in-sample: v = 0.26" in text
    assert "leave-one-out: v = 0.28" in text
    assert "largest class: error 0.6667" in text


def test_a_row_that_alone_determines_a_slope_leaves_the_estimate_undefined():
    fit = REGRESSION.fit(np.c_[X[:, 1:], np.arange(150) == 7], Y)
    assert np.isnan(fit.left_out.residual_variance)
    assert "leave-one-out: undefined" in repr(fit)


@pytest.mark.parametrize(("n_used", "message"), [(5, "p > n"), (6, "overfitted")])
def test_a_bound_from_too_few_rows_is_not_shown_as_a_guarantee(n_used, message):
    x = np.random.default_rng(3).normal(size=X.shape)
    weights = np.isin(np.arange(150), [0, 1, 50, 51, 100, 101][:n_used])
    with pytest.warns(jd.FitWarning, match=message):
        REGRESSION.fit(x, Y, weights=weights)


def test_checking_some_rows_keeps_the_bound_and_estimates_the_rest():
    random, y = np.random.default_rng(0), np.arange(12_000) % 3
    x = 2 * np.eye(3)[y] + random.normal(size=(12_000, 3))
    fit = jd.IndicatorRegression(max_checked=4000).fit(x, y)
    scores = fit_least_squares(x, y, np.ones(len(y)), 3)(x)
    squares = ((np.eye(3)[y] - scores) ** 2).sum(axis=1)
    leverages = (np.linalg.qr(np.c_[np.ones(len(y)), x])[0] ** 2).sum(axis=1)
    press_statistic = np.mean(squares / (1 - leverages) ** 2)
    assert fit.residual_variance == pytest.approx(squares.mean(), abs=1e-12)
    assert fit.left_out.residual_variance == pytest.approx(press_statistic, abs=2e-5)
    assert fit.bounds.observed_error == pytest.approx(np.mean(scores.argmax(1) != y), abs=0.015)
    assert_allclose(fit.bounds.confusion.sum(axis=1), 1 / 3, atol=0.01)
    assert "estimated from 4000 of the rows" in repr(fit)
