"""A user's M-estimators, whose integrands have kinks and jumps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxdiscrim as jd

MODEL = jd.GaussianMixture([-1, 1])


class RobustCentroids(jd.Procedure):
    """The nearest centre, where each solves the sum of psi(x - centre) = 0 in its class."""

    supervised = True
    cutoff: float
    kind: str = jd.static(default="huber")

    def compute_psi(self, offset):
        if self.kind == "huber":
            return jnp.clip(offset, -self.cutoff, self.cutoff)
        share = offset @ offset / self.cutoff**2
        return offset * (share <= 1) * ((1 - share) ** 2 if self.kind == "biweight" else 1)

    def equations(self, centers, distribution):
        def integrand(x, code):
            members = jax.nn.one_hot(code, 2, dtype=x.dtype)
            return jnp.outer(members, self.compute_psi(x - centers[code]))

        return distribution.expect(integrand)

    def solve(self, sample, key):
        moments = sample.class_moments(jnp.zeros((2, sample.n_features)))
        means = moments.first / moments.mass[:, None]
        return jax.lax.fori_loop(0, 40, lambda _, c: c + 2 * self.equations(c, sample), means)

    def approximate(self, model):
        return jnp.asarray(model.means)

    def rule(self, centers):
        return jd.NearestCenterRule(centers)


def compute_huber_efficiency(cutoff):
    mass = 2 * stats.norm.cdf(cutoff) - 1
    return mass**2 / (mass - 2 * cutoff * stats.norm.pdf(cutoff) + cutoff**2 * (1 - mass))


def compute_efficiency(cutoff):
    return jd.efficiency(RobustCentroids(cutoff), MODEL, RobustCentroids(50.0))


@pytest.mark.parametrize("cutoff", [1.299, 1.301, 1.345])
def test_huber_efficiency_matches_its_closed_form(cutoff):
    assert compute_efficiency(cutoff) == pytest.approx(compute_huber_efficiency(cutoff), abs=1e-8)


def test_huber_efficiency_has_the_right_derivative_in_the_cutoff():
    expected = (compute_huber_efficiency(1.3451) - compute_huber_efficiency(1.3449)) / 2e-4
    with jax.enable_x64(True):
        assert jax.grad(compute_efficiency)(1.345) == pytest.approx(expected, abs=1e-6)


def test_hard_rejection_includes_its_boundary_term():
    procedure, expected = RobustCentroids(2.2414, "rejection"), stats.chi2.cdf(2.2414**2, 3)
    assert jd.efficiency(procedure, MODEL, RobustCentroids(50.0)) == pytest.approx(expected)
    errors = jd.standard_errors(procedure, MODEL.draw(0, 40_000))
    np.testing.assert_allclose(errors, (20_000 * expected) ** -0.5, rtol=0.03)


def test_biweight_in_five_dimensions_is_a_bayes_rule():
    p, threshold = 5, 21.6
    weight = stats.chi2(p).expect(lambda s: (1 - s / threshold) ** 4 * s / p, ub=threshold)
    slope = stats.chi2(p).expect(lambda s: (1 - s / threshold) ** 2 * s / p, ub=threshold)
    model = jd.GaussianMixture(np.eye(2, p))
    means = RobustCentroids(1e6, "biweight")
    actual = jd.efficiency(RobustCentroids(threshold**0.5, "biweight"), model, means)
    assert actual == pytest.approx(slope**2 / weight, abs=1e-6)
