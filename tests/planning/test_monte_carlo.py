import pickle

import jax
import numpy as np
import pytest

import jaxdiscrim as jd
from tests.devices import make_cpu_mesh
from tests.planning.oracles import (
    MU,
    POINT,
    SIGMA,
    compute_finite_differences,
    get_reference,
    make_reference_study,
    make_study_at,
    simulate_lda,
    simulate_means,
)

STUDY = jd.Study(MU, SIGMA, np.eye(2), 5, 9, 0.3)


def assert_same(first, second):
    np.testing.assert_allclose(first.mean, second.mean, rtol=1e-12)
    np.testing.assert_allclose(first.standard_error, second.standard_error, rtol=1e-9)


def test_monte_carlo_error_is_within_four_standard_errors_of_the_reference():
    result = jd.monte_carlo_error(make_reference_study())
    assert (abs(result.mean - get_reference("exact")) < 4 * result.standard_error).all()


def test_two_designs_match_the_exact_error():
    study = make_study_at(np.array(POINT), two_designs=True)
    result = jd.monte_carlo_error(study)
    assert abs(result.mean - jd.exact_error(study)) < 4 * result.standard_error < 1e-3


def test_standardized_errors_have_zero_mean_and_unit_variance():
    exact = jd.exact_error(STUDY)
    results = [jd.monte_carlo_error(STUDY, key=key) for key in range(200)]
    scores = np.array([(result.mean - exact) / result.standard_error for result in results])
    assert abs(scores.mean()) < 0.25 and 0.85 < scores.std() < 1.15


def test_variance_is_far_below_that_of_plain_draws():
    result = jd.monte_carlo_error(STUDY.replace(n0=500, n1=500))
    plain = simulate_means(MU, SIGMA, np.eye(2) / 500, np.eye(2) / 500, 0.3, 10_000)
    assert plain.var() / len(plain) > 1000 * result.standard_error**2


@pytest.mark.parametrize(
    ("k", "n0", "n1", "prior1"), [(1, 1, 2, 0.3), (4, 2, 4, 0.7), (4, 25, 10, 0.2)]
)
def test_ordinary_lda_matches_fits_to_rows(k, n0, n1, prior1):
    study = jd.Study(1.5 * np.eye(k)[0], np.eye(k), None, n0, n1, prior1, known_covariance=False)
    result = jd.monte_carlo_error(study, 100_000)
    errors = simulate_lda(1.5, k, n0, n1, prior1, n_fits=50_000)
    standard_error = np.hypot(result.standard_error, errors.std() / np.sqrt(len(errors)))
    assert abs(result.mean - errors.mean()) < 4 * standard_error


def test_ordinary_lda_tends_to_its_first_order_term():
    study = jd.Study(1.5 * np.eye(4)[0], np.eye(4), None, 2e4, 5e4, 0.2, known_covariance=False)
    terms = jd.expansion_terms(study)
    excess = jd.monte_carlo_error(study, 100_000).mean - terms.bayes_error
    assert excess == pytest.approx(terms.error - terms.bayes_error, rel=1e-3)


def test_gradient_is_that_of_the_estimate_even_at_lam_equal_to_sigma():
    def estimate_error(v):
        return jd.monte_carlo_error(make_study_at(v)).mean

    point = np.array(POINT)
    gradient = jax.jit(jax.grad(estimate_error))(point)
    np.testing.assert_allclose(
        gradient, compute_finite_differences(estimate_error, point), atol=1e-6
    )
    exact = compute_finite_differences(lambda v: jd.exact_error(make_study_at(v)), point)
    np.testing.assert_allclose(gradient, exact, atol=2e-3)


def test_settings_sharded_over_a_mesh_equal_separate_calls():
    sizes = np.arange(1.0, 2600)  # Six tiles, the last one short, on four devices.
    study = STUDY.replace(n0=sizes)
    sharded = jd.monte_carlo_error(study, 302, mesh=make_cpu_mesh())
    for index in (0, 1000, 2598):
        single_call = jd.monte_carlo_error(STUDY.replace(n0=sizes[index]), 302)
        assert_same(jax.tree.map(lambda leaf, index=index: leaf[index], sharded), single_call)


def test_draws_are_sharded_over_a_mesh_when_settings_are_few():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:3], ("devices",))
    single_call = jd.monte_carlo_error(STUDY)
    assert_same(jd.monte_carlo_error(STUDY, mesh=mesh), single_call)
    traced = jax.jit(lambda study: jd.monte_carlo_error(study, mesh=mesh))(STUDY)
    np.testing.assert_allclose(traced.mean, single_call.mean, rtol=1e-5)
    np.testing.assert_allclose(traced.standard_error, single_call.standard_error, rtol=1e-3)


def test_combined_pieces_equal_a_single_run():
    pieces = [jd.monte_carlo_error(STUDY, start=start) for start in (10_000, 0)]
    combined = jd.MonteCarloError.combine(pickle.loads(pickle.dumps(pieces)))
    assert_same(combined, jd.monte_carlo_error(STUDY, 20_000))
    assert "n_draws=20000" in repr(combined)
    with pytest.raises(ValueError, match="separate draws"):
        jd.MonteCarloError.combine([*pieces, pieces[0]])
    with pytest.raises(ValueError, match="different studies"):
        jd.MonteCarloError.combine([pieces[0], jd.monte_carlo_error(STUDY.replace(n0=6))])


def test_new_settings_keys_and_ranges_do_not_recompile(caplog):
    jd.monte_carlo_error(STUDY)
    with jax.log_compiles():
        jd.monte_carlo_error(STUDY.replace(n0=7.5, prior1=0.9), key=5, start=40)
    assert "Compiling" not in caplog.text


def test_memory_does_not_grow_with_the_draws(on_cpu):
    study = STUDY.replace(n0=np.arange(1.0, 101))
    compute = jax.jit(lambda study: jd.monte_carlo_error(study, 10**8).mean)
    assert compute.lower(study).compile().memory_analysis().temp_size_in_bytes < 2**23


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n_draws": 2}, "at least 6"), ({"start": 3}, "even"), ({"n_draws": 10**10}, "limit")],
)
def test_monte_carlo_error_rejects_invalid_counts(options, message):
    with pytest.raises(ValueError, match=message):
        jd.monte_carlo_error(STUDY, **options)
