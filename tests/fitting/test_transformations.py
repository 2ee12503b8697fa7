"""Derivatives are correct or rejected, and calls work under any of JAX's settings."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxdiscrim as jd
from jaxdiscrim._core.memory import copy_aligned
from tests.datasets import make_blobs

X, Y = make_blobs(60, k=2, outliers=0)
MODEL = jd.GaussianMixture([-1, 1])
CLUSTERERS = [jd.TrimmedKMeans(2, alpha=0), jd.TClust(2, alpha=0)]


@pytest.mark.parametrize(
    ("procedure", "field"),
    [*zip(CLUSTERERS, ["centers", "covariances"], strict=True), (jd.LDA(), "means")],
    ids=["TrimmedKMeans", "TClust", "LDA"],
)
def test_a_row_of_weight_zero_has_its_one_sided_derivative(procedure, field):
    def measure(weight):
        weights = 2.0 * (np.arange(60) > 0) + weight * (np.arange(60) == 0)
        return getattr(procedure.fit(X, Y, weights=weights), field).sum()

    with jax.enable_x64(True):
        evaluate = jax.jit(jax.value_and_grad(measure))
        (value, slope), (perturbed, _) = evaluate(0.0), evaluate(1e-6)
    assert abs(float(slope)) > 1e-3
    assert float(slope) == pytest.approx((float(perturbed) - float(value)) / 1e-6, rel=1e-4)


@pytest.mark.parametrize(
    "measure",
    [
        lambda alpha: jd.TrimmedKMeans(2, alpha).fit(X).inertia,
        lambda alpha: jd.TClust(2, alpha).fit(X).log_likelihood,
        lambda alpha: jd.RobustLDA(alpha).fit(X, Y).means.sum(),
    ],
)
def test_a_derivative_in_alpha_is_refused_on_data(measure):
    with pytest.raises(ValueError, match="step function of alpha"):
        jax.grad(measure)(0.1)


def test_a_derivative_in_alpha_is_refused_at_zero_on_a_model():
    slope = jax.grad(lambda alpha: jd.TrimmedKMeans(2, alpha).fit(MODEL).centers[1, 0])
    with pytest.raises(ValueError, match="diverge"):
        slope(0.0)
    assert np.isnan(jax.jit(slope)(0.0))


def test_replace_equals_the_constructor():
    study, sample = jd.Study([1.0], 1.0), jd.Sample(X, Y)
    for replaced, expected in [
        (MODEL.replace(variances=4), jd.GaussianMixture([-1, 1], variances=4)),
        (jd.RobustLDA().replace(priors=[0.9, 0.1]), jd.RobustLDA(priors=[0.9, 0.1])),
        (
            jd.LDA(shrinkage="auto").replace(priors={1: 0.2, 0: 0.8}),
            jd.LDA(shrinkage="auto", priors={1: 0.2, 0: 0.8}),
        ),
        (jd.TClust(2, 0.1).replace(n_trimmed=3), jd.TClust(2, n_trimmed=3)),
        (jd.Stepwise().replace(merge=False), jd.Stepwise(merge=False)),
        (study.replace(sigma=4.0), jd.Study([1.0], 4.0)),
        (sample.replace(weights=Y), jd.Sample(X, Y, weights=Y)),
    ]:
        jax.tree.map(np.testing.assert_array_equal, replaced, expected)


@pytest.mark.parametrize(
    ("value", "name", "bad"),
    [
        (jd.TrimmedKMeans(2), "alpha", 10),
        (jd.RobustLDA(), "alpha", 0.9),
        (jd.Logistic(), "penalty", -1),
        (MODEL, "variances", -1),
        (jd.Contaminated(MODEL, [9.0], 0.1), "epsilon", 2),
        (jd.Study([1.0], 1.0), "prior1", 2),
    ],
)
def test_replace_validates_names_and_values(value, name, bad):
    with pytest.raises(TypeError, match="no argument 'aplha'"):
        value.replace(aplha=0.3)
    with pytest.raises(ValueError, match=name):
        value.replace(**{name: bad})


@pytest.mark.parametrize("covariance", [[[1, 0.5], [0.500005, 1]], [[1, 1], [1, 1]]])
def test_studies_and_models_refuse_the_same_covariances(covariance):
    with pytest.raises(ValueError, match=r"symmetric|definite"):
        jd.GaussianMixture(np.eye(2), covariances=covariance)
    with pytest.raises(ValueError, match=r"symmetric|definite"):
        jd.Study([1, 0], covariance)


@pytest.mark.parametrize("method", ["predict_proba", "transform"])
def test_no_call_reads_its_argument_after_returning(method):
    call = getattr(jd.LDA().fit(X.astype(np.float32), Y), method)
    rows = np.tile(X, (3000, 1))
    expected = np.array(call(copy_aligned(rows, np.float32)))
    for _ in range(10):
        x = copy_aligned(rows, np.float32)
        result = call(x)
        x[::-1] = 0
        np.testing.assert_array_equal(result, expected)


def test_batched_analyses_run_inside_an_ambient_mesh():
    def simulate_errors(model, **options):
        return jd.simulate(jd.LDA(), model, 20, n_replicates=8, **options).errors

    mesh = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    expected, resampled = simulate_errors(MODEL), jd.bootstrap(jd.LDA(), X, Y, n_replicates=8)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(simulate_errors(MODEL, mesh=mesh), expected, rtol=1e-12)
        with jax.enable_x64(True):
            traced = jax.jit(lambda model: simulate_errors(model, mesh=mesh))(MODEL)
        values = jd.bootstrap(jd.LDA(), X, Y, n_replicates=8, mesh=mesh).values
    np.testing.assert_allclose(traced, expected, rtol=1e-12)
    np.testing.assert_allclose(values, resampled.values, rtol=1e-9)


@pytest.mark.parametrize("generator", ["rbg", "unsafe_rbg"])
def test_combined_pieces_equal_a_single_simulation_with_any_generator(generator):
    with jax.default_prng_impl(generator):
        assert (jd.LDA().fit(X, Y).predict(X) == Y).all()
        single_run, *pieces = (
            jd.simulate(jd.LDA(), MODEL, 20, n_replicates=count, start=start, key=jax.random.key(1))
            for start, count in ((0, 16), (0, 8), (8, 8))
        )
    np.testing.assert_allclose(jd.Simulation.combine(pieces).errors, single_run.errors, rtol=1e-12)


@pytest.mark.parametrize(
    "procedure",
    [*CLUSTERERS, jd.LDA(), jd.RobustLDA(), jd.Logistic(penalty=0.1), jd.IndicatorRegression()],
    ids=type,
)
def test_fits_work_under_strict_promotion(procedure):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        fit = procedure.fit(X, Y)
        assert jd.error_rate(fit, jd.Sample(X, Y)) == 0
        traced = jax.eval_shape(lambda x, w: procedure.fit(x, Y, weights=w).predict(x), X, X[:, 0])
    assert traced.shape == (60,)


INTERRUPTED_SCRIPT = """
import os, signal, threading
import jax
import jaxdiscrim as jd

class Counter(jd.Procedure):
    limit: float

    def solve(self, sample, key):
        return jax.lax.while_loop(lambda x: x.sum() < self.limit, lambda x: x + 1, sample.x)

    def rule(self, params):
        return jd.NearestCenterRule(params)

x = [0.0] * 5000
Counter(1.0).fit(x)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    Counter(float("inf")).fit(x)
except KeyboardInterrupt:
    os._exit(42)
"""


def test_sigint_interrupts_a_non_terminating_fit():
    assert subprocess.run([sys.executable, "-c", INTERRUPTED_SCRIPT], timeout=120).returncode == 42
