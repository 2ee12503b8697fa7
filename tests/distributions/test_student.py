"""Student mixtures, against SciPy's t and F distributions and closed forms."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import jaxdiscrim as jd

MODEL = jd.StudentMixture([-1, 1], degrees_of_freedom=5)


@given(st.floats(1, 1000), st.floats(-30, 30))
def test_mass_below_is_the_t_distribution_function(degrees, threshold):
    mass = jd.StudentMixture([1], 4, degrees).mass_below(np.ones(1), threshold)
    assert mass == pytest.approx(stats.t.cdf(threshold, degrees, 1, 2), abs=1e-8)


def test_ball_mass_is_the_f_distribution_function():
    model = jd.StudentMixture(np.zeros((1, 30)), degrees_of_freedom=3)
    mass = model.integrate_cells(jd.Cells(np.zeros((1, 30)), threshold=45)).mass[0]
    assert mass == pytest.approx(stats.f.cdf(1.5, 30, 3), abs=1e-6)


@pytest.mark.parametrize("cost", [1, 3])
def test_bayes_rule_picks_the_larger_weighted_density(cost):
    model = jd.StudentMixture([-1, 2], [1, 3], 4, [0.3, 0.7], labels=["a", "b"])
    x = np.linspace(-40, 40, 400_001)
    densities = np.array([0.3 * stats.t.pdf(x, 4, -1), 0.7 * stats.t.pdf(x, 4, 2, 3**0.5)])
    rule = jd.bayes_rule(model, costs=None if cost == 1 else [[0, cost], [1, 0]])
    codes = (densities * [[cost], [1]]).argmax(axis=0)
    np.testing.assert_array_equal(rule.predict(x), np.array(["a", "b"])[codes])
    expected = np.trapezoid(densities[1 - codes, np.arange(len(x))], x)
    assert jd.error_rate(rule, model) == pytest.approx(expected, abs=1e-5)


def test_draws_have_t_tails():
    sample = MODEL.draw(0, 20_000)
    assert stats.kstest(sample.x[:, 0] - (2 * sample.y - 1), stats.t(5).cdf).pvalue > 0.01


def test_lda_excess_error_matches_its_closed_form_and_simulation():
    # The boundary is the midpoint of the means, shifted by variance * log odds / distance.
    variance = 5 / 3
    curvature = 6 / (5 + 1) * stats.t.pdf(1, 5)
    expected = curvature / 2 * (variance + variance**2)
    assert jd.excess_error(jd.LDA(), MODEL) == pytest.approx(expected, rel=1e-6)
    result = jd.simulate(jd.LDA(), MODEL, 1000, 2000)
    assert abs(result.mean - stats.t.cdf(-1, 5) - expected / 1000) < 4 * result.standard_error


def test_trimmed_kmeans_solves_the_t_equations():
    def compute_residuals(point):
        center, radius = point
        lower, upper = max(center - radius, 0), center + radius
        parts = [stats.t(5, mean) for mean in (-1, 1)]
        mass = sum(part.cdf(upper) - part.cdf(lower) for part in parts)
        return mass - 0.9, sum(
            part.expect(lambda x: x - center, lb=lower, ub=upper) for part in parts
        )

    fit = jd.TrimmedKMeans(2, 0.1).fit(MODEL)
    expected = optimize.fsolve(compute_residuals, [1.2, 1.3])
    np.testing.assert_allclose([fit.centers[1, 0], fit.radius], expected, atol=1e-6)


@pytest.mark.parametrize("degrees", [1, 2])
def test_a_moment_that_does_not_exist_is_refused(degrees):
    model = MODEL.replace(degrees_of_freedom=degrees)
    with pytest.raises(ValueError, match="tails are too heavy"):
        jd.LDA().fit(model)
    assert np.isnan(model.expect(lambda x, _: x[0] ** 2))


def test_error_has_a_derivative_in_the_degrees_of_freedom():
    rule = jd.NearestCenterRule([[-1.0], [1.0]])
    slope = jax.grad(lambda df: jd.error_rate(rule, MODEL.replace(degrees_of_freedom=df)))(5.0)
    assert slope == pytest.approx((stats.t.cdf(-1, 5.01) - stats.t.cdf(-1, 4.99)) / 0.02, rel=1e-3)


def test_invalid_degrees_of_freedom_raise():
    with pytest.raises(ValueError, match=r"degrees_of_freedom must be .* at least 1, got 0\.5"):
        jd.StudentMixture([0, 1], degrees_of_freedom=0.5)
