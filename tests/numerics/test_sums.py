"""Every strategy for sums over rows, against NumPy."""

import functools

import jax
import numpy as np
import pytest

from jaxdiscrim._execution.platforms import use_platform
from jaxdiscrim._numerics.kernels import segment_sums

RNG = np.random.default_rng(0)
N = 20_001
X, LABELS, WEIGHTS = RNG.normal(size=(N, 3)), RNG.integers(4, size=N), RNG.random(N)


@pytest.fixture(params=["cpu", "gpu"], autouse=True)
def each_platform(request):
    with jax.enable_x64(True), use_platform(request.param):
        yield


@pytest.mark.parametrize("n", [50, N])
@pytest.mark.parametrize(
    "strategy",
    [segment_sums.sum_by_product, segment_sums.sum_by_scatter, segment_sums.sum_by_reduction],
)
def test_group_sums_and_their_derivatives_match_numpy(strategy, n):
    x, labels, weights = X[:n], LABELS[:n], WEIGHTS[:n]
    origins = jax.numpy.asarray(X[:5])
    differentiate = functools.partial(
        jax.jvp, lambda w: strategy(segment_sums.GroupedRows(x, labels, w, origins), 5)
    )
    actual = jax.jit(differentiate)((weights,), (weights**2,))
    for (sizes, totals), power in zip(actual, (1, 2), strict=True):
        members = np.eye(5)[labels].T * weights**power
        np.testing.assert_allclose(sizes, members.sum(axis=1), atol=2e-15 * n)
        np.testing.assert_allclose(totals, members @ (x - X[labels]), atol=2e-15 * n)


@pytest.mark.parametrize(("n", "p"), [(50, 3), (50, 65), (N, 3), (N, 12), (N, 65)])
def test_weighted_gram_matches_numpy(n, p):
    x, weights = np.random.default_rng(0).normal(size=(n, p)), WEIGHTS[:n]
    gram = jax.jit(segment_sums.compute_weighted_gram)(x, weights)
    np.testing.assert_allclose(gram, x.T * weights @ x, atol=2e-15 * n)


@pytest.mark.parametrize("k", [5, 100])
def test_group_minima_match_numpy(k):
    minima = jax.jit(segment_sums.find_group_minima, static_argnums=2)(WEIGHTS, LABELS, k)
    np.testing.assert_array_equal(minima[:4], [WEIGHTS[j == LABELS].min() for j in range(4)])
    assert minima[4] >= WEIGHTS.max()
