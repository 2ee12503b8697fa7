import pickle

import jax
import numpy as np
import pytest
from scipy import stats

import jaxdiscrim as jd
from tests.analysis.example_procedures import ClassMeans, HostClassMeans
from tests.devices import make_cpu_mesh

MODEL = jd.GaussianMixture([-1, 1])
BAYES = stats.norm.cdf(-1)


@pytest.fixture(scope="module")
def whole():
    return jd.simulate(ClassMeans(), MODEL, 40, 1003)


def test_simulated_error_at_fixed_sizes_matches_the_closed_form():
    # With distant classes the means never swap, and the threshold is N(0, 1/n).
    result = jd.simulate(ClassMeans(), jd.GaussianMixture([-2, 2]), 20, 20_000, fixed_sizes=True)
    exact = stats.norm.cdf(-2 / np.sqrt(1 + 1 / 20))
    assert abs(result.mean - exact) < 4 * result.standard_error < 2e-4
    assert result.standard_error == pytest.approx(stats.sem(result.errors))


def test_simulation_has_exact_float64_errors_and_supports_repr_and_pickle(whole):
    assert whole.errors.shape == (1003,) and whole.errors.dtype == np.float64
    assert whole.errors.min() >= BAYES and len(set(whole.errors)) == 1003
    assert "ClassMeans" in repr(pickle.loads(pickle.dumps(whole)))


def test_simulate_on_a_mesh_equals_one_device(whole):
    mesh = make_cpu_mesh()
    sharded = jd.simulate(ClassMeans(), MODEL, 40, 1003, mesh=mesh)
    np.testing.assert_allclose(sharded.errors, whole.errors, rtol=1e-12)


def test_combined_pieces_equal_a_single_simulation(whole, capsys):
    first = jd.simulate(ClassMeans(), MODEL, 40, 500)
    second = jd.simulate(ClassMeans(), MODEL, 40, 503, start=500)
    joined = jd.Simulation.combine([second, first])
    np.testing.assert_allclose(joined.errors, whole.errors, rtol=1e-12)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(ValueError, match="share replicates"):
        jd.Simulation.combine([first, whole])
    with pytest.raises(ValueError, match="share their procedures"):
        jd.Simulation.combine([first, jd.simulate(ClassMeans(), MODEL, 40, 503, start=500, key=1)])


def test_host_procedure_receives_the_same_draws(whole):
    result = jd.simulate(HostClassMeans(), MODEL, 40, 5)
    np.testing.assert_allclose(result.errors, whole.errors[:5], rtol=1e-12)


def test_trimming_is_robust_to_outliers_on_shared_draws():
    procedures = {"plain": jd.TrimmedKMeans(2, 0, n_init=8), "trim": jd.TrimmedKMeans(2, n_init=8)}
    contaminated = jd.simulate(
        procedures, MODEL, 100, 200, jd.Contaminated(MODEL, [50], 0.02), fixed_sizes=True
    )
    assert contaminated.mean[0] == pytest.approx(0.5) and contaminated.mean[1] < 0.17
    clean = jd.simulate(
        procedures, MODEL, 100, 200, jd.Contaminated(MODEL, [50], 0), fixed_sizes=True
    )
    gap = clean.difference("trim", "plain")
    assert gap == pytest.approx(
        (np.diff(clean.mean)[0], stats.sem(np.diff(clean.errors, axis=0)[0]))
    )
    assert 0 < gap.standard_error < np.hypot(*clean.standard_error) and gap.mean > 0


def test_failed_fits_are_counted_and_excluded():
    rare = jd.GaussianMixture([-1, 1], priors=[0.97, 0.03])
    with pytest.warns(jd.FitWarning, match="left out"):
        result = jd.simulate(ClassMeans(), rare, 40)
    assert stats.binomtest(int(result.n_failed), 1000, 0.97**40).pvalue > 1e-3
    assert result.n_failed == np.isnan(result.errors).sum()
    assert result.mean == pytest.approx(np.nanmean(result.errors))
    with pytest.raises(ValueError, match="Every fit"):
        jd.simulate(ClassMeans(), jd.GaussianMixture([-1, 1], priors=[1 - 1e-9, 1e-9]), 40)


def test_simulate_supports_jit_and_vmap_and_rejects_grad(whole):
    def run(variance):
        return jd.simulate(ClassMeans(), jd.GaussianMixture([-1, 1], variances=variance), 40, 1003)

    results = jax.jit(jax.vmap(run))(np.float32([1, -1]))
    np.testing.assert_allclose(results.errors[0], whole.errors, atol=1e-5)
    assert np.isnan(results.mean[1]) and (results.status[1] == jd.Status.BAD_MODEL).all()
    with pytest.raises(ValueError, match="no derivative"):
        jax.grad(lambda variance: run(variance).mean)(1.0)


def test_simulate_lowers_for_cuda():
    run = jax.jit(lambda model: jd.simulate(ClassMeans(), model, 40, 10).errors)
    text = jax.export.export(run, platforms=["cuda"])(jd.GaussianMixture(np.eye(3))).mlir_module()
    assert "callback" not in text and "HIGHEST" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ClassMeans, MODEL, 40), "must be a procedure"),
        ((ClassMeans(), [[0], [1]], 40), "bootstrap"),
        ((ClassMeans(), MODEL, 2.5), "whole number"),
        ((ClassMeans(), MODEL, 40, 0), "n_replicates"),
        ((ClassMeans(), MODEL, 2**31), "at most"),
        ((ClassMeans(), MODEL, 40, 9, jd.GaussianMixture([0, 1, 2])), "3 classes"),
        ((ClassMeans(), MODEL, 40, 9, jd.GaussianMixture(np.eye(2))), "2 features"),
        ((jd.TrimmedKMeans(9), MODEL, 5), "n_clusters"),
    ],
)
def test_simulate_rejects_invalid_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.simulate(*arguments)
