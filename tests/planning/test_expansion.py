import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdiscrim as jd
from tests.planning.oracles import (
    MU,
    POINT,
    SIGMA,
    compute_finite_differences,
    get_reference,
    make_random_covariances,
    make_reference_study,
    make_study_at,
)

seeds = st.integers(0, 2**32 - 1)


def test_expansion_error_matches_the_reference_and_warns_outside_its_range():
    with pytest.warns(jd.FitWarning, match="3 of 16"):
        errors = jd.expansion_error(make_reference_study())
    terms = jd.expansion_terms(make_reference_study())
    np.testing.assert_allclose(terms.error, get_reference("expansion"), rtol=0, atol=1e-10)
    np.testing.assert_allclose(errors, np.where(terms.valid, terms.error, np.nan), rtol=1e-13)


def test_expansion_terms_match_the_paper():
    study = make_reference_study()
    terms, n0, n1, p1 = jd.expansion_terms(study), study.n0, study.n1, study.prior1
    slope = np.linalg.solve(study.sigma, study.mu[..., None])
    d = np.sqrt((slope[..., 0] * study.mu).sum(axis=1))
    c = np.log(p1 / (1 - p1)) / d
    s = (slope.mT @ study.lam @ slope)[:, 0, 0] / d**2
    r = np.linalg.solve(study.sigma, study.lam).trace(axis1=1, axis2=2) - s
    k = np.sqrt(p1 * (1 - p1) / (2 * np.pi)) * np.exp(-(d**2) / 8 - c**2 / 2)
    k_prime = d / 2 + 2 * c**2 / d + 2 * c * (n0 - n1) / (n0 + n1)
    actual = terms.distance, terms.across, terms.along, terms.density, terms.along_weight
    np.testing.assert_allclose(actual, (d, r, s, k, k_prime), rtol=1e-10, atol=1e-12)
    # Where it is marked valid, the expansion's excess has a relative error below 1/3.
    excess = (terms.error - terms.bayes_error) / (get_reference("exact") - terms.bayes_error)
    assert terms.valid.sum() >= 8 and (abs(excess - 1)[terms.valid] < 1 / 3).all()


def test_okamoto_error_matches_the_reference_and_warns_outside_its_range():
    errors = jd.okamoto_error([2, 2, 2, 6], [2, 10, 10, 10], [10, 100, 10, 10])
    np.testing.assert_allclose(errors, [0.1708, 0.1647, 0.2191, 0.0020], atol=5e-5)
    with pytest.warns(jd.FitWarning, match="range of validity"):
        assert np.isnan(jd.okamoto_error(1, 50, 10))


def test_coinciding_classes_have_no_expansion():
    with pytest.raises(ValueError, match=r"undefined.*exact_error"):
        jd.expansion_error(jd.Study([0, 0], SIGMA, SIGMA))
    assert jd.expansion_error(jd.Study([0, 0], SIGMA, 0 * SIGMA, prior1=0.3)) == 0.3
    assert jd.expansion_error(jd.Study([0, 0], SIGMA, SIGMA, prior1=1)) == 0


def test_two_designs_agree_with_the_exact_error_at_large_sizes():
    study = make_study_at(np.array(POINT), two_designs=True).replace(n0=1e5, n1=3e5)
    terms = jd.expansion_terms(study)
    exact = jd.exact_error(study) - terms.bayes_error
    assert terms.error - terms.bayes_error == pytest.approx(exact, rel=1e-4)


def test_expansion_gradient_matches_finite_differences_with_x64_off():
    def compute_error(v):
        return jd.expansion_error(make_study_at(v))

    point = np.array(POINT)
    np.testing.assert_allclose(
        jax.jit(jax.grad(compute_error))(point),
        compute_finite_differences(compute_error, point),
        atol=1e-6,
    )


def test_criterion_has_the_corrected_sign():
    study = jd.Study([1.5, 0], np.eye(2), np.diag([1.5, 0.5]), 1000, 100, 0.75)
    comparison = jd.compare_designs(study)
    change = jd.exact_error(study) - jd.exact_error(study.replace(lam=np.eye(2)))
    assert comparison.criterion == pytest.approx(0.499, abs=5e-4)
    assert change == pytest.approx(1.81e-4, abs=5e-7)
    assert comparison.error_change == pytest.approx(change, rel=0.02)
    assert "depends on mu" in repr(comparison)


def test_range_of_the_criterion_is_that_over_all_directions():
    rng = np.random.default_rng(0)
    lam, lam1, other = make_random_covariances(rng, 3, 2)
    angles = np.linspace(0, np.pi, 2000)
    mu = 3 * np.c_[np.cos(angles), np.sin(angles)] @ np.linalg.cholesky(SIGMA).T
    study = jd.Study(mu, SIGMA, lam, 300, 500, 0.3, lam1=lam1)
    comparison = jd.compare_designs(study, other)
    change = jd.expansion_error(study) - jd.expansion_error(study.replace(lam=other, lam1=other))
    np.testing.assert_allclose(comparison.error_change, change, atol=1e-14)
    np.testing.assert_allclose(comparison.lowest, comparison.criterion.min(), atol=1e-5)
    np.testing.assert_allclose(comparison.highest, comparison.criterion.max(), atol=1e-5)


def test_compare_designs_returns_the_expected_verdicts():
    designs = [SIGMA, SIGMA / 2, 2 * SIGMA, np.eye(2)]
    comparison = jd.compare_designs(jd.Study(MU, SIGMA, designs))
    assert comparison.verdict.tolist() == ["the same", "always better", *["always worse"] * 2]
    assert comparison.verdict_at_any_distance[1:].tolist() == [
        "always better",
        "always worse",
        "depends on mu",
    ]
    with pytest.raises(ValueError, match="undefined"):
        jd.compare_designs(jd.Study(0 * MU, SIGMA, designs))


@given(seeds, st.floats(0, 1), st.floats(0.05, 0.95))
def test_criterion_is_nonnegative_under_brailovskys_conditions(seed, b, prior1):
    rng = np.random.default_rng(seed)
    sigma, mu = make_random_covariances(rng, 4), rng.uniform(0.2, 4) * np.eye(4)[rng.integers(4)]
    study = jd.Study(mu, sigma, jd.brailovsky_design(sigma, b), *rng.uniform(5, 500, 2), prior1)
    assert jd.compare_designs(study).criterion >= -1e-9


@given(seeds, st.floats(0.01, 100), st.floats(0.05, 0.95))
def test_estimator_7_has_no_paradox(seed, gamma, prior1):
    rng = np.random.default_rng(seed)
    sigma, mu = make_random_covariances(rng, 4), rng.normal(size=4)
    study = jd.Study(mu, sigma, jd.supplement_design(sigma, gamma), *rng.uniform(5, 500, 2), prior1)
    comparison = jd.compare_designs(study)
    assert comparison.verdict == comparison.verdict_at_any_distance == "always better"


def test_paradox_threshold_is_the_root_of_the_criterion():
    assert jd.paradox_threshold(jd.Study(MU, SIGMA)) == pytest.approx(19 / 13, rel=1e-12)
    assert jd.paradox_threshold(jd.Study(MU, np.eye(2))) == 0
    study = jd.Study([1.5, -0.4], SIGMA, n0=30, n1=70, prior1=0.2)
    pooled = jd.supplement_design(SIGMA, jd.paradox_threshold(study), estimator="mean")
    assert not np.allclose(pooled, SIGMA)
    assert jd.compare_designs(study.replace(lam=pooled)).criterion == pytest.approx(0, abs=1e-12)
