"""On large data a step reads only the rows that move. It must still be Lloyd's step."""

import jax
import numpy as np
import pytest
from sklearn.cluster import KMeans

import jaxdiscrim as jd
from jaxdiscrim._trimming import concentration
from tests.devices import make_cpu_mesh

N, P, K = 66_000, 8, 4
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, P)) * np.linspace(2, 1, P)
WEIGHTS = RNG.integers(4, size=N) + 0.25 * (np.arange(N) % 2)

pytestmark = [pytest.mark.optimized, pytest.mark.filterwarnings("ignore:The fit stopped at")]


def run_lloyd_steps(x, weights, n_trimmed, n_steps):
    centers = x[:K]
    for _ in range(n_steps):
        distances = ((x[:, None] - centers) ** 2).sum(axis=2)
        order = np.argsort(distances.min(axis=1), kind="stable")
        kept = np.empty(N)
        remaining_weight = weights.sum() - n_trimmed - (weights[order].cumsum() - weights[order])
        kept[order] = remaining_weight.clip(0, weights[order])
        members = (distances.argmin(axis=1) == np.arange(K)[:, None]) * kept
        centers = members @ x / members.sum(axis=1, keepdims=True)
    return centers


def fit_from_first_rows(x, weights=None, **options):
    assert x.size >= concentration._MIN_INCREMENTAL_ENTRIES
    return jd.TrimmedKMeans(K, init=x[:K], tol=0, **options).fit(x, weights=weights)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_thirty_incremental_steps_equal_lloyd_steps(weights):
    expected = run_lloyd_steps(X, np.ones(N) if weights is None else weights, 5000, 30)
    np.testing.assert_allclose(
        fit_from_first_rows(X, weights, n_trimmed=5000, max_iter=30).centers, expected, 1e-9
    )


def test_float32_fit_at_a_large_offset_converges_to_the_cluster_means():
    x = (X + 1000).astype(np.float32)
    result = jax.device_get(fit_from_first_rows(x, alpha=0.1))
    means = [x[result.labels == j].mean(axis=0, dtype=float) for j in range(K)]
    assert result.n_iter > 20
    np.testing.assert_allclose(result.centers, means, atol=0.01)


def test_fit_converges_to_scikit_learns_fixed_point():
    ours, theirs = (
        fit_from_first_rows(X, alpha=0),
        KMeans(K, init=X[:K], tol=0, max_iter=500).fit(X),
    )
    assert ours.converged
    np.testing.assert_array_equal(ours.labels, theirs.labels_)
    np.testing.assert_allclose(ours.centers, theirs.cluster_centers_, atol=1e-12)


def test_sharded_incremental_steps_equal_lloyd_steps(monkeypatch):
    monkeypatch.setattr(concentration, "_MIN_INCREMENTAL_ENTRIES", X.size // 4)
    with jax.enable_x64(True):
        x = jax.device_put(X, jax.NamedSharding(make_cpu_mesh(), jax.P("rows")))
        procedure = jd.TrimmedKMeans(K, n_trimmed=5000, init=X[:K], tol=0, max_iter=30)
        np.testing.assert_allclose(
            procedure.fit(x).centers, run_lloyd_steps(X, np.ones(N), 5000, 30), 1e-9
        )
