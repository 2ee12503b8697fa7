import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr

import jaxdiscrim as jd
from tests.planning.oracles import (
    MU,
    POINT,
    SIGMA,
    compute_finite_differences,
    get_reference,
    is_within_sampling_error,
    make_random_covariances,
    make_reference_study,
    make_study_at,
    simulate_means,
)


def compute_polar_quadrature(k, d, n0, n1, p1):
    """For lam = sigma, by integrating over the estimated difference's length and angle."""
    s, share, beta = np.sqrt(1 / n0 + 1 / n1), n0 / (n0 + n1), np.log(p1 / (1 - p1))
    nodes, weights = np.polynomial.legendre.leggauss(300)
    upper_limit = (9 + np.sqrt(k)) * s
    r = np.interp(nodes, [-1, 1], [max(0, d - 9 * s), d + upper_limit])[:, None]
    angle = np.interp(
        nodes, [-1, 1], [0, min(np.pi, 1.5 * upper_limit / d) if d > 9 * s else np.pi]
    )
    along, tau = d * np.cos(angle), np.sqrt(1 + 1 / (n0 + n1))
    density = r ** (k - 1) * np.sin(angle) ** (k - 2) * np.outer(weights, weights)
    density *= np.exp(-(r**2 - 2 * r * along + d**2) / (2 * s**2))
    shift = beta / r + (0.5 - share) * r
    errors = (1 - p1) * ndtr((shift - (1 - share) * along) / tau)
    errors += p1 * ndtr((-shift - share * along) / tau)
    return np.average(errors, weights=density)


def test_exact_error_matches_the_reference_in_both_forms():
    study = make_reference_study()
    for form in (study, study.replace(lam1=study.lam)):
        np.testing.assert_allclose(jd.exact_error(form), get_reference("exact"), rtol=0, atol=1e-13)


def test_exact_error_matches_polar_quadrature_at_extreme_settings():
    rng = np.random.default_rng(0)
    d, (n0, n1) = 10 ** rng.uniform(-2, 1, 24), 10 ** rng.uniform(0, 5, (2, 24))
    p1 = rng.choice([0.5, 0.1, 0.7], 24)
    study = jd.Study(d[:, None] * np.eye(10)[0], np.eye(10), n0=n0, n1=n1, prior1=p1)
    expected = [
        compute_polar_quadrature(10, *setting) for setting in zip(d, n0, n1, p1, strict=True)
    ]
    np.testing.assert_allclose(jd.exact_error(study), expected, rtol=1e-9)


def test_exact_error_of_two_designs_matches_simulation():
    lam, lam1 = np.array([[3.0, -1], [-1, 0.5]]), np.array([[1.0, 2], [2, 4]])
    study = jd.Study(MU, SIGMA, lam, 3, 5, 0.3, lam1=lam1)
    assert is_within_sampling_error(
        jd.exact_error(study), simulate_means(MU, SIGMA, lam / 3, lam1 / 5, 0.3)
    )


def test_extra_rows_increase_the_error_of_pooled_means_and_decrease_that_of_gls():
    pooled, weighted = (jd.supplement_design(SIGMA, 0.5, estimator=e) for e in ("mean", "gls"))
    errors = jd.exact_error(jd.Study(MU, SIGMA, [SIGMA, pooled, weighted], 20, 20))
    np.testing.assert_allclose(errors, [0.070350, 0.071078, 0.069543], atol=5e-7)


@pytest.mark.parametrize(
    ("mu", "scale", "prior1", "expected"),
    [
        (0, 1, 0.5, 0.5),
        (0, 1, 0.3, 0.3553311228),
        (0, 0, 0.3, 0.3),
        (0, 0, 0.5, 0.5),
        (2, 0, 0.5, ndtr(-1)),
        (2, 1, 0, 0),
        (2, 1, 1, 0),
    ],
)
def test_exact_and_monte_carlo_errors_match_known_values_in_degenerate_studies(
    mu, scale, prior1, expected
):
    study = jd.Study([mu, 0], np.eye(2), scale * np.eye(2), 5, 9, prior1)
    assert jd.exact_error(study) == pytest.approx(expected, abs=1e-10)
    result = jd.monte_carlo_error(study)
    assert abs(result.mean - expected) <= 4 * result.standard_error + 1e-12


@given(st.integers(0, 2**32 - 1))
def test_exact_error_exceeds_bayes_and_is_invariant_to_class_order(seed):
    rng = np.random.default_rng(seed)
    mu, (sigma, lam, lam1) = rng.normal(size=2), make_random_covariances(rng, 3, 2)
    (n0, n1), prior1 = 10 ** rng.uniform(-1, 4, 2), rng.uniform(0.01, 0.99)
    study = jd.Study(mu, sigma, lam, n0, n1, prior1, lam1=lam1)
    swapped = jd.Study(-mu, sigma, lam1, n1, n0, 1 - prior1, lam1=lam)
    assert study.bayes_error - 1e-14 <= jd.exact_error(study) < 1
    assert jd.exact_error(study) == pytest.approx(jd.exact_error(swapped), rel=1e-10)


def test_derivatives_at_equal_eigenvalues_match_finite_differences():
    def compute_error(v):
        return jd.exact_error(make_study_at(v))

    point = np.array(POINT)
    slopes = compute_finite_differences(compute_error, point)
    curvatures = compute_finite_differences(
        lambda v: compute_finite_differences(compute_error, v, 1e-4), point, 1e-4
    )
    with jax.enable_x64(True):
        hessian, gradient = jax.jit(
            jax.jacfwd(lambda v: (jax.grad(compute_error)(v),) * 2, has_aux=True)
        )(point)
        np.testing.assert_allclose(gradient, slopes, atol=1e-9)
        np.testing.assert_allclose(hessian, curvatures, atol=1e-6)


def test_gradient_of_two_designs_matches_finite_differences_with_x64_off():
    def compute_error(v):
        return jd.exact_error(make_study_at(v, two_designs=True))

    point = np.array(POINT)
    np.testing.assert_allclose(
        jax.grad(compute_error)(point), compute_finite_differences(compute_error, point), atol=1e-6
    )


def test_exact_error_rejects_an_estimated_covariance():
    with pytest.raises(ValueError, match="monte_carlo_error"):
        jd.exact_error(jd.Study(MU, SIGMA, known_covariance=False))
