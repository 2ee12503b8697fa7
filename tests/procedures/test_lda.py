import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.covariance import oas
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxdiscrim as jd
from tests.procedures.oracles import X, Y


def compute_boundary(fit):
    return -np.diff(fit.rule.intercept_at_zero).item() / np.diff(fit.rule.coef).item()


def test_lda_on_iris_matches_r_mass():
    # From MASS 7.3-60: lda(x, y)$scaling and $svd, and predict()$posterior[71, ].
    scaling = [
        [0.829377642266, -0.024102148877],
        [1.534473067700, -2.164521234658],
        [-2.201211655562, 0.931921210029],
        [-2.810460308843, -2.839187852983],
    ]
    variances = np.array([48.642643802259, 4.579982710971]) ** 2
    fit = jd.LDA().fit(X, Y)
    assert_allclose(fit.scalings, scaling, atol=1e-10)
    assert_allclose(fit.explained_variance_ratio, variances / variances.sum())
    assert_allclose(fit.transform(X), (X - X.mean(axis=0)) @ scaling, atol=1e-9)
    assert_allclose(fit.predict_proba(X)[70], [7.40811758162e-28, 0.253228224738, 0.746771775262])


def test_boundary_uses_divisor_n_minus_c_and_priors_move_only_the_intercept():
    x, y = [0, 2, 4, 6, 8], list("aabbb")
    plain, equal = jd.LDA().fit(x, y), jd.LDA(priors=[0.5, 0.5]).fit(x, y)
    assert compute_boundary(plain) == pytest.approx(3.5 - 10 / 3 * np.log(1.5) / 5)
    assert compute_boundary(equal) == pytest.approx(3.5)
    assert_allclose(plain.rule.coef, equal.rule.coef)


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_priors_are_matched_by_label(kind):
    fit = jd.LDA(priors=kind({"b": 0.9, "a": 0.1})).fit([0, 2, 4, 6, 8], list("aabbb"))
    assert compute_boundary(fit) == pytest.approx(3.5 - 10 / 3 * np.log(9) / 5)


def test_lda_treats_weights_as_frequencies():
    fit = jd.LDA().fit([0, 2, 6, 8], list("aabb"), weights=[3, 1, 1, 1])
    assert_allclose(fit.means.ravel(), [0.5, 7])
    assert_allclose(fit.priors, [2 / 3, 1 / 3])
    assert_allclose(fit.covariance, [[5 / 4]])


def test_classes_with_zero_variance_are_separated():
    fit = jd.LDA().fit([2, 2, 7, 7], list("aabb"), weights=[1, 1, 1, 1])
    assert compute_boundary(fit) == pytest.approx(4.5)


def test_a_class_with_one_row_fits():
    assert jd.LDA().fit([0, 2, 4, 6, 20], list("aaaab")).predict([3, 19]).tolist() == ["a", "b"]


def test_known_covariance_and_priors_give_the_plug_in_rule():
    covariance = np.eye(4) + 0.5
    fit = jd.LDA(priors=[0.2, 0.3, 0.5], covariance=covariance).fit(X, Y)
    offsets = X[:, None] - [X[j == Y].mean(axis=0) for j in range(3)]
    density = np.exp(-(offsets @ np.linalg.inv(covariance) * offsets).sum(axis=2) / 2)
    density *= [0.2, 0.3, 0.5]
    assert_allclose(fit.predict_proba(X), density / density.sum(axis=1, keepdims=True))


def test_shrinkage_matches_scikit_learn_on_standardised_columns():
    x = X / np.sqrt(jd.LDA().fit(X, Y).covariance.diagonal())
    peer = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3).fit(x, Y)
    ours = jd.LDA(shrinkage=0.3).fit(x, Y)
    assert_allclose(ours.covariance * 147 / 150, peer.covariance_, atol=1e-12)


def test_lda_applies_and_reports_shrinkage_when_columns_exceed_rows():
    random, y = np.random.default_rng(1), np.arange(20) % 2
    train, test = (y[:, None] + random.normal(size=(20, 60)) for _ in range(2))
    train[:, :30] += 2 * random.normal(size=(20, 1))
    with pytest.warns(jd.FitWarning, match="n - c < 2 p"):
        fit = jd.LDA().fit(train, y)
    assert_array_equal(fit.predict(test), y)
    residuals = train - fit.means[y]
    # scikit-learn drops the terms in 2/p, and counts n where we count n - c.
    assert fit.shrinkage == pytest.approx(oas(residuals / residuals.std(axis=0))[1], rel=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": [0.5, 0.6, 0.1]}, "sum of the priors must be 1"),
        ({"priors": [0.5, 0.5]}, "one number for each of the classes"),
        ({"priors": {0: 0.5, 7: 0.5}}, "must name exactly the classes"),
        ({"shrinkage": 2}, "shrinkage must be a share from 0 to 1"),
        ({"shrinkage": "best"}, "shrinkage must be one of"),
        ({"covariance": [[1, 0.5], [0, 1]]}, "not symmetric"),
        ({"covariance": [[1, 2], [2, 1]]}, "not positive definite"),
        ({"covariance": np.eye(2)}, r"must have shape \(4, 4\)"),
    ],
)
def test_lda_rejects_invalid_settings(options, message):
    with pytest.raises(ValueError, match=message):
        jd.LDA(**options).fit(X, Y)


def test_only_the_invalid_setting_fails_under_vmap():
    fits = jax.vmap(lambda share: jd.LDA(shrinkage=share).fit(X, Y))(np.array([0.3, 2.0]))
    assert fits.status.tolist() == [jd.Status.OK, jd.Status.BAD_SETTING]
    assert_allclose(fits.rule.coef[0], jd.LDA(shrinkage=0.3).fit(X, Y).rule.coef, atol=1e-3)
    assert np.isnan(fits.rule.coef[1]).all()
