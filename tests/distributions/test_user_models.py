"""A user's model works in `error_rate`, `influence` and `simulate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxdiscrim as jd

VARIANCE = np.pi**2 / 3


class LogisticClasses(jd.Model):
    """Two equally likely classes on the line, with standard logistic noise."""

    locations: jax.Array

    def match_mixture(self):
        return jd.GaussianMixture(self.locations, variances=VARIANCE)

    def draw_rows(self, key, codes):
        return (self.locations[codes] + jax.random.logistic(key, codes.shape))[:, None]

    def compute_class_cdf(self, direction, threshold):
        return jax.nn.sigmoid((threshold - direction[0] * self.locations) / abs(direction[0]))

    def expect(self, integrand, along=None):
        noise, codes = jnp.tile(jnp.linspace(-40, 40, 321), 2), jnp.repeat(jnp.arange(2), 321)
        weights = jax.scipy.stats.logistic.pdf(noise) * 0.25 / 2
        values = jax.vmap(integrand)((self.locations[codes] + noise)[:, None], codes)
        return jax.tree.map(lambda value: jnp.tensordot(weights, value, 1), values)


MODEL = LogisticClasses(np.array([-1.0, 1.0]))


def compute_error(cut):
    return (expit(-1 - cut) + expit(cut - 1)) / 2


@pytest.mark.parametrize("centers", [[[-1.0], [2.0]], [[2.0], [-1.0]]])
def test_the_error_rate_has_its_closed_form(centers):
    rule = jd.NearestCenterRule(centers)
    assert jd.error_rate(rule, MODEL) == pytest.approx(compute_error(0.5), rel=1e-12)
    contaminated = jd.Contaminated(MODEL, [9.0], 0.1, y=0)
    assert jd.error_rate(rule, contaminated) == pytest.approx(0.9 * compute_error(0.5) + 0.1)


def test_the_influence_of_a_point_on_the_error_has_its_closed_form():
    # With known priors, a point x of class 1 moves that mean by 2 (x - 1), and the cut by half.
    x, slope = np.array([-3.0, 0.5, 4.0]), expit(1) * expit(-1)
    curvature = slope * (expit(1) - expit(-1))
    found = jd.influence(jd.LDA(priors=[0.5, 0.5]), MODEL, x, y=1, order=2)
    np.testing.assert_allclose(found, curvature * (x - 1) ** 2, rtol=1e-6)
    assert jd.LDA().fit(MODEL).covariance.item() == pytest.approx(VARIANCE, rel=1e-9)


def test_simulation_agrees_with_numpy():
    means = np.random.default_rng(0).logistic(size=(20_000, 2, 30)).mean(axis=2)
    result = jd.simulate(jd.LDA(priors=[0.5, 0.5]), MODEL, [30, 30], 2000)
    assert abs(result.mean - compute_error(means.mean(axis=1)).mean()) < 4 * result.standard_error
    assert MODEL.draw(0, 2000).y.mean() == pytest.approx(0.5, abs=0.04)


def test_a_missing_integral_is_named():
    with pytest.raises(NotImplementedError, match="LogisticClasses must define `cell_moments`"):
        jd.TrimmedKMeans(2).fit(MODEL)
    with pytest.raises(NotImplementedError, match="must define `compute_miss_rates`"):
        jd.error_rate(jd.NearestCenterRule([[-1.0], [0.0], [1.0]]), MODEL)


def test_a_constant_numpy_covariance_works_beside_traced_means():
    class Wrapped(jd.Model):
        means: jax.Array

        def match_mixture(self):
            return jd.GaussianMixture(self.means, covariances=np.diag([2.0, 1.0]))

        def expect(self, integrand, along=None):
            return self.match_mixture().expect(integrand, along)

    fit = jd.LDA().fit(Wrapped(np.eye(2)))
    np.testing.assert_allclose(fit.covariance, np.diag([2, 1]), atol=1e-12)
