"""Public calls with the GPU's strategies and block sizes, against the same calls with the CPU's."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxdiscrim as jd
from experiments.benchmarks.harness import MissingPeer
from experiments.benchmarks.r import load_r_data
from jaxdiscrim._execution.platforms import use_platform
from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._numerics.kernels.selection import trim_costs
from jaxdiscrim._numerics.neighbors.nearest import find_nearest_center
from tests.datasets import make_blobs
from tests.devices import make_cpu_mesh

pytestmark = [
    pytest.mark.usefixtures("half_precision_at_any_size"),
    pytest.mark.filterwarnings("ignore:The fit stopped at"),
]


def run_on_both_platforms(call):
    with use_platform("gpu"):
        forced = jax.device_get(call())
    with use_platform("cpu"), jax.default_device(jax.devices("cpu")[0]):
        return forced, jax.device_get(call())


def load_letters():
    try:
        return load_r_data("mlbench", "LetterRecognition", "-1")
    except MissingPeer:
        pytest.skip("LetterRecognition needs R's mlbench")


def draw_ties():
    return np.random.default_rng(0).integers(6, size=(70_000, 8))


@pytest.mark.parametrize(
    ("load", "k", "is_weighted", "is_sharded"),
    [
        (load_letters, 26, False, False),
        (load_letters, 26, True, True),
        (lambda: load_digits().data, 10, True, False),
        (draw_ties, 4, False, True),
    ],
    ids=["letters", "letters-weights-shards", "digits-weights", "ties-shards"],
)
def test_gpu_and_cpu_steps_give_the_same_labels_and_radius(load, k, is_weighted, is_sharded):
    x = load().astype(np.float32)
    weights = np.arange(len(x), dtype=np.float32) % 3 if is_weighted else None
    procedure = jd.TrimmedKMeans(k, 0.1, init=x[:k], max_iter=6)
    rows = jax.device_put(x, jax.NamedSharding(make_cpu_mesh(), jax.P("rows"))) if is_sharded else x
    forced, default = run_on_both_platforms(lambda: procedure.fit(rows, weights=weights))
    np.testing.assert_array_equal(forced.labels, default.labels)
    np.testing.assert_array_equal(forced.sizes, default.sizes)
    np.testing.assert_allclose(forced.centers, default.centers, atol=2e-5)

    # The centres differ by the rounding of their sums. From equal centres the threshold is equal.
    @jax.jit
    def find_threshold(x, weights):
        return trim_costs(
            find_nearest_center(x, default.centers)[0], weights, default.n_trimmed, Shards()
        )

    with jax.default_device(jax.devices("cpu")[0]):
        results = run_on_both_platforms(lambda: find_threshold(x, weights))
    jax.tree.map(np.testing.assert_array_equal, *results)


def test_gpu_and_cpu_incremental_steps_give_the_same_fit():
    x = np.random.default_rng(0).normal(size=(66_000, 8))
    procedure = jd.TrimmedKMeans(4, 0.1, init=x[:4], max_iter=25, tol=0)
    forced, default = run_on_both_platforms(lambda: procedure.fit(x))
    np.testing.assert_array_equal(forced.labels, default.labels)
    np.testing.assert_allclose(forced.centers, default.centers, atol=1e-13)


@pytest.mark.parametrize(
    "procedure",
    [jd.TrimmedKMeans(3), jd.TClust(3, n_init=32), jd.LDA(), jd.Logistic()],
    ids=lambda procedure: type(procedure).__name__,
)
def test_gpu_and_cpu_fits_agree_up_to_rounding(procedure):
    x, y = make_blobs(20_000, gap=6)
    forced, default = run_on_both_platforms(lambda: procedure.fit(x, y % 3).params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-9), forced, default)


def test_replicates_do_not_depend_on_the_platform():
    procedures = [jd.TrimmedKMeans(2, 0.1, n_init=20), jd.LDA()]
    model = jd.GaussianMixture([[-1.0, 0], [1, 0]])
    forced, default = run_on_both_platforms(lambda: jd.simulate(procedures, model, 100, 40).errors)
    np.testing.assert_allclose(forced, default, rtol=1e-5)
