"""Rules of minimum expected cost, and the analyses that score by cost."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import jaxdiscrim as jd

BINARY_COSTS = np.array([[0.0, 1.0], [5.0, 0.0]])
GENERAL_COSTS = np.array([[0.5, 1.0, 9.0], [2.0, 0.0, 1.0], [7.0, 3.0, 1.0]])
PER_CLASS_COSTS = np.array([[0.0, 4.0, 4.0], [1.0, 0.0, 1.0], [3.0, 3.0, 1.0]])
LABELS = np.array(list("abc"))
CODES = np.arange(120) % 3
X = np.random.default_rng(0).normal(size=(120, 2)) + np.array([[0, 0], [1.5, 0], [0, 1.5]])[CODES]
Y = LABELS[CODES]
LINE = jd.GaussianMixture([-1, 1], priors=[0.7, 0.3])


def compute_threshold_cost(threshold):
    return 0.7 * norm.sf(threshold + 1) + 5 * 0.3 * norm.cdf(threshold - 1)


@pytest.mark.parametrize("procedure", [jd.LDA, jd.Logistic])
@pytest.mark.parametrize("costs", [GENERAL_COSTS, PER_CLASS_COSTS])
def test_predictions_minimize_expected_cost(procedure, costs):
    plain, fit = procedure().fit(X, Y), procedure(costs=costs).fit(X, Y)
    probabilities = plain.predict_proba(X)
    np.testing.assert_allclose(fit.predict_proba(X), probabilities, atol=1e-12)
    np.testing.assert_array_equal(fit.predict(X), LABELS[(probabilities @ costs).argmin(axis=1)])
    assert (fit.predict(X) != plain.predict(X)).any()
    assert isinstance(fit.rule, jd.LinearRule) == (costs is PER_CLASS_COSTS)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(X), fit.predict(X))
    assert str(fit).startswith(str(plain))


@given(st.integers(0, 10**6))
def test_random_costs_are_minimized_at_any_scale_and_offset(seed):
    rng = np.random.default_rng(seed)
    costs = rng.exponential(size=(3, 3)) * (1 - np.eye(3))
    fit = jd.LDA(costs=costs * rng.exponential() + rng.exponential(size=(3, 1))).fit(X, Y)
    np.testing.assert_array_equal(fit.predict(X), LABELS[(fit.predict_proba(X) @ costs).argmin(1)])


def test_indicator_regression_uses_scores_as_probabilities():
    design = np.c_[np.ones(120), X]
    scores = design @ np.linalg.lstsq(design, np.eye(3)[CODES])[0]
    expected = LABELS[(scores @ GENERAL_COSTS).argmin(axis=1)]
    fit = jd.IndicatorRegression(costs=GENERAL_COSTS).fit(X, Y)
    np.testing.assert_allclose(fit.scores(X), scores, atol=1e-12)
    np.testing.assert_array_equal(fit.predict(X), expected)
    assert "without costs" in str(fit)
    stepwise = jd.Stepwise(0, merge=False, costs=GENERAL_COSTS).fit(X, Y)
    np.testing.assert_array_equal(stepwise.predict(X), expected)


def test_stepwise_divides_a_merged_group_among_its_classes():
    fit = jd.Stepwise(0, force=[{"b", "c"}], final="lda", costs=GENERAL_COSTS).fit(X, Y)
    groups = jd.LDA().fit(X, np.minimum(CODES, 1)).predict_proba(X)
    probabilities = groups[:, [0, 1, 1]] * [1, 0.5, 0.5]
    np.testing.assert_array_equal(fit.predict(X), LABELS[(probabilities @ GENERAL_COSTS).argmin(1)])


def test_frames_are_matched_by_class_name():
    expected = jd.LDA(costs=GENERAL_COSTS).fit(X, Y).predict(X)
    frame = pd.DataFrame(GENERAL_COSTS, LABELS, LABELS).loc[list("cab"), list("bca")]
    square = pl.DataFrame(frame.loc[list("bca")].to_dict("list"))
    for costs in (frame, square):
        procedure = jd.LDA(costs=costs).replace(shrinkage=None)
        np.testing.assert_array_equal(procedure.fit(X, Y).predict(X), expected)


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ([1, 2, 3], "square matrix"),
        (BINARY_COSTS, "one column for each of the classes"),
        (-GENERAL_COSTS, "not negative"),
        (GENERAL_COSTS * np.nan, "finite"),
        (np.eye(3), "at least the diagonal entry"),
        (np.ones((3, 3)), "exceed its diagonal"),
        ({"a": 1}, "got the mapping"),
        (pd.DataFrame(GENERAL_COSTS, list("abd"), list("abd")), "name exactly the classes"),
        (pd.DataFrame(GENERAL_COSTS, list("abd"), list("abc")), "name the same classes"),
    ],
)
def test_invalid_costs_raise(costs, message):
    with pytest.raises(ValueError, match=message):
        jd.LDA(costs=costs).fit(X, Y)


def test_positional_costs_need_one_class_order():
    with pytest.raises(ValueError, match="costs is given by position"):
        jd.LDA(costs=GENERAL_COSTS).fit(X, pd.Categorical(Y, list("cba")))
    rule = jd.LinearRule([[0.0, 1.0]], [0.0, 0.0], classes=(1, 0))
    with pytest.raises(ValueError, match="costs is given by position"):
        jd.error_rate(rule, LINE, costs=BINARY_COSTS)


def test_traced_costs_give_a_status():
    def fit_with_costs(costs):
        return jd.LDA(costs=costs).fit(X, CODES)

    fits = jax.vmap(fit_with_costs)(jnp.array([GENERAL_COSTS, -GENERAL_COSTS]))
    assert fits.status.tolist() == [jd.Status.OK, jd.Status.BAD_SETTING]


def test_bayes_rule_and_expected_cost_match_closed_forms():
    threshold = np.log(0.7 / (5 * 0.3)) / 2
    rule = jd.bayes_rule(LINE, costs=BINARY_COSTS)
    assert rule.predict([threshold - 1e-9, threshold + 1e-9]).tolist() == [0, 1]
    expected = pytest.approx(compute_threshold_cost(threshold), abs=1e-12)
    assert jd.error_rate(rule, LINE, costs=BINARY_COSTS) == expected
    assert jd.error_rate(jd.LDA(costs=BINARY_COSTS).fit(LINE), LINE, costs=BINARY_COSTS) == expected
    clusters = jd.NearestCenterRule([[threshold + 1], [threshold - 1]])
    assert jd.error_rate(clusters, LINE, costs=BINARY_COSTS) == expected
    with pytest.raises(ValueError, match="one cluster per class"):
        jd.error_rate(jd.NearestCenterRule([[0.0], [1.0], [2.0]]), LINE, costs=BINARY_COSTS)


def test_three_class_bayes_risk_matches_quadrature():
    means, priors = np.array([-1.0, 0.5, 2.0]), np.array([0.5, 0.2, 0.3])
    grid = np.linspace(-10, 10, 200_001)
    risks = (priors * norm.pdf(grid[:, None] - means)) @ GENERAL_COSTS
    model = jd.GaussianMixture(means[:, None], priors=priors)
    risk = jd.error_rate(jd.bayes_rule(model, costs=GENERAL_COSTS), model, costs=GENERAL_COSTS)
    assert risk == pytest.approx(np.trapezoid(risks.min(axis=1), grid), abs=1e-6)


def test_bayes_risk_in_the_plane_matches_quadrature_and_has_no_influence():
    means = np.array([[0, 0], [1.5, 0], [0, 1.5]])
    grid = np.linspace(-7, 8, 1501)[:, None]
    densities = norm.pdf(grid - means[:, 0])[:, None] * norm.pdf(grid - means[:, 1]) / 3
    model = jd.GaussianMixture(means)
    risk = jd.error_rate(jd.bayes_rule(model, costs=GENERAL_COSTS), model, costs=GENERAL_COSTS)
    assert risk == pytest.approx((densities @ GENERAL_COSTS).min(axis=2).sum() * 1e-4, abs=1e-6)
    with pytest.raises(ValueError, match="no accurate derivative"):
        jd.influence(jd.LDA(costs=GENERAL_COSTS), model, [[0.0, 0.0]], 0, costs=GENERAL_COSTS)


def test_expected_cost_on_a_test_sample_is_the_mean_cost():
    fit, rows = jd.LDA().fit(X, Y), CODES != 1
    expected = GENERAL_COSTS[CODES, np.searchsorted(LABELS, fit.predict(X))][rows].mean()
    actual = jd.error_rate(fit, jd.Sample(X[rows], Y[rows]), costs=GENERAL_COSTS)
    assert actual == pytest.approx(expected, abs=1e-12)


def test_sample_derivative_estimates_the_derivative_of_the_expected_cost():
    test = LINE.draw(0, 50_000)

    def compute_cost(threshold):
        rule = jd.LinearRule([[0.0, 1.0]], jnp.array([0.0, -threshold]))
        return jd.error_rate(rule, test, costs=BINARY_COSTS)

    expected = -0.7 * norm.pdf(1.5) + 1.5 * norm.pdf(-0.5)
    assert jax.grad(compute_cost)(0.5) == pytest.approx(expected, rel=0.06)


def test_influence_on_expected_cost_matches_finite_differences():
    def compute_cost(epsilon, costs):
        # The moments of (1 - epsilon) LINE + epsilon times the point 3 of class 1.
        shares = np.array([0.7 * (1 - epsilon), 0.3 * (1 - epsilon) + epsilon])
        means = np.array([-1, (0.3 * (1 - epsilon) + 3 * epsilon) / shares[1]])
        variance = 2 * (1 - epsilon) + 9 * epsilon - shares @ means**2
        log_odds = np.log(shares[0] * costs[0, 1] / (shares[1] * costs[1, 0]))
        return compute_threshold_cost(means.mean() + variance * log_odds / np.ptp(means))

    step = 1e-4
    low, _, high = (compute_cost(e, 1 - np.eye(2)) for e in (-step, 0, step))
    first = jd.influence(jd.LDA(), LINE, [3.0], 1, costs=BINARY_COSTS)
    assert first[0] == pytest.approx((high - low) / (2 * step), rel=1e-6)
    low, middle, high = (compute_cost(e, BINARY_COSTS) for e in (-step, 0, step))
    second = jd.influence(jd.LDA(costs=BINARY_COSTS), LINE, [3.0], 1, order=2, costs=BINARY_COSTS)
    assert second[0] == pytest.approx((high - 2 * middle + low) / step**2, rel=1e-5)


def test_simulation_scores_by_expected_cost():
    procedures = {"plain": jd.LDA(), "costs": jd.LDA(costs=BINARY_COSTS)}
    result = jd.simulate(procedures, LINE, 2000, 20, costs=BINARY_COSTS)
    thresholds = np.log([0.7 / 0.3, 0.7 / 1.5]) / 2
    np.testing.assert_allclose(result.mean, compute_threshold_cost(thresholds), rtol=0.02)
    assert "mean cost" in str(result)
    np.testing.assert_allclose(result.to_frame()[["plain", "costs"]].mean(), result.mean)
