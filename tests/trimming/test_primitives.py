"""The primitives of the trimming loop against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from jaxdiscrim._execution.blocks import map_blocks, sum_blocks
from jaxdiscrim._execution.platforms import use_platform
from jaxdiscrim._numerics.kernels.bitset import RowBitset
from jaxdiscrim._numerics.kernels.gather import count_at_most
from jaxdiscrim._numerics.linalg.eigenvalue_constraints import restrict_ratio
from jaxdiscrim._numerics.probability.hash_random import draw_uniforms
from jaxdiscrim._trimming.multistart.seeding import seed_centers
from tests.datasets import make_blobs


@given(flags=st.lists(st.booleans(), min_size=100, max_size=100))
def test_marked_rows_are_each_visited_once(flags):
    np.testing.assert_array_equal(count_visits(np.array(flags)), flags)


@jax.jit
def count_visits(flags):
    return RowBitset.from_mask(flags).sum(
        lambda rows, is_counted: jnp.zeros(100).at[rows].add(is_counted), 7
    )


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("n", [5, 4096, 5000])
def test_count_at_most_matches_numpy(n, platform):
    sorted_values = np.sort(np.random.default_rng(0).integers(50, size=n)).astype(np.float32)
    targets = np.arange(-1, 51, 0.5, dtype=np.float32)
    expected = np.searchsorted(sorted_values, targets, side="right")
    with use_platform(platform):
        np.testing.assert_array_equal(jax.jit(count_at_most)(sorted_values, targets), expected)


def test_block_operations_handle_a_partial_last_block():
    x = np.arange(23, dtype=np.float32)
    np.testing.assert_array_equal(map_blocks(lambda block: 2 * block, x, 5), 2 * x)
    assert sum_blocks(lambda block, is_counted: block @ is_counted, x, 5) == x.sum()


@given(
    values=st.lists(st.just(0.0) | st.floats(1e-3, 1e3), min_size=6, max_size=6).filter(any),
    ratio=st.floats(1, 100),
)
def test_restriction_is_as_likely_as_a_numerical_optimum(values, ratio):
    values, sizes = np.reshape(values, (3, 2)), np.array([5.0, 1.0, 20.0])

    def compute_deviance(variances):
        return sizes @ (np.log(variances) + values / variances).sum(axis=1)

    def compute_deviance_at(log_m):
        return compute_deviance(values.clip(np.exp(log_m), ratio * np.exp(log_m)))

    with jax.enable_x64(True):
        restricted = np.asarray(jax.jit(restrict_ratio)(values, sizes, ratio, 0.0))
    assert restricted.max() <= ratio * restricted.min() * (1 + 1e-12)
    assert (
        compute_deviance(restricted)
        <= optimize.minimize_scalar(compute_deviance_at, bounds=(-20, 10)).fun + 1e-9
    )


def test_seeds_avoid_outliers_and_cover_the_groups():
    x, groups = make_blobs(100, k=4, outliers=0.1, gap=12)
    x[groups < 0] *= 1000
    draws = np.random.default_rng(0).random((200, 4, 3), np.float32)
    seed = jax.vmap(lambda u: seed_centers(jnp.asarray(x.T), jnp.int32(10), u)[0])
    rows = np.linalg.norm(np.asarray(jax.jit(seed)(draws))[:, :, None] - x, axis=3).argmin(axis=2)
    assert (groups[rows] < 0).mean() < 0.05  # Half of the share under uniform sampling.
    assert np.mean([len(set(start)) == 4 for start in groups[rows]]) > 0.85


def test_hash_random_values_are_uniform_and_streams_are_uncorrelated():
    first, second, other_key = (
        np.asarray(draw_uniforms(jax.random.key(seed), stream, (20_000,), np.float32))
        for seed, stream in [(0, 0), (0, 1), (1, 0)]
    )
    assert stats.kstest(first, "uniform").pvalue > 0.001
    correlations = np.corrcoef([first, second, other_key, np.roll(first, 1)]) - np.eye(4)
    assert abs(correlations).max() < 0.03
