import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import jaxdiscrim as jd
from tests.procedures.oracles import WEIGHTS, X, Y

NOISY_X = X + np.random.default_rng(0).normal(size=X.shape)


@pytest.mark.parametrize("penalty", [0, 0.05])
def test_logistic_matches_scikit_learn(penalty):
    peer = LogisticRegression(alpha=penalty * WEIGHTS.sum(), solver="newton-cholesky", tol=1e-12)
    expected = peer.fit(NOISY_X, Y, sample_weight=WEIGHTS).predict_proba(NOISY_X)
    fit = jd.Logistic(penalty=penalty).fit(NOISY_X, Y, weights=WEIGHTS)
    assert_allclose(fit.predict_proba(NOISY_X), expected, atol=1e-9)
    assert fit.log_loss == pytest.approx(-np.average(np.log(expected[range(150), Y]), 0, WEIGHTS))


def test_separated_classes_give_a_finite_rule_and_a_warning():
    x = X + 3 * Y[:, None]
    with pytest.warns(jd.FitWarning, match="perfectly separated"):
        fit = jd.Logistic().fit(x, Y, weights=np.ones(150))
    assert fit.converged
    assert np.isfinite(fit.rule.coef).all()
    assert_array_equal(fit.predict(x), Y)


def test_one_separated_class_does_not_change_the_odds_of_the_others():
    with pytest.warns(jd.FitWarning, match="perfectly separated"):
        rule = jd.Logistic().fit(X, Y, weights=np.ones(150)).rule
    peer = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X[50:], Y[50:])
    assert_allclose(rule.coef[:, 2] - rule.coef[:, 1], peer.coef_[0], rtol=1e-6)


def test_a_class_without_weight_is_never_predicted_and_is_no_separation():
    fit = jd.Logistic().fit(NOISY_X, Y, weights=Y != 0)
    peer = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12).fit(
        NOISY_X[50:], Y[50:]
    )
    assert_allclose(fit.predict_proba(NOISY_X)[:, 1:], peer.predict_proba(NOISY_X), atol=1e-7)


def test_the_iteration_limit_is_reported():
    with pytest.warns(jd.FitWarning, match="max_iter"):
        assert not jd.Logistic(max_iter=2).fit(NOISY_X, Y).converged


def test_too_many_coefficients_are_refused():
    with pytest.raises(ValueError, match="at most 5000 coefficients"):
        jd.Logistic().fit(np.zeros((4, 3000)), [0, 1, 2, 2])


@pytest.mark.parametrize("penalty", [0, 0.05])
def test_fit_with_many_coefficients_needs_at_most_two_newton_iterations(penalty):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=1500)
    x = (rng.normal(size=(4, 25))[y] / 3 + rng.normal(size=(1500, 25))) * np.geomspace(0.1, 10, 25)
    peer = LogisticRegression(alpha=penalty * len(x), solver="newton-cholesky", tol=1e-12).fit(x, y)
    fit = jd.Logistic(penalty=penalty).fit(x, y)
    assert_allclose(fit.predict_proba(x), peer.predict_proba(x), atol=1e-9)
    assert fit.n_iter <= 2


def test_separation_is_detected_with_many_coefficients():
    x, y = load_digits(n_class=4, return_X_y=True)
    with pytest.warns(jd.FitWarning, match="perfectly separated"):
        assert_array_equal(jd.Logistic().fit(x, y).predict(x), y)
