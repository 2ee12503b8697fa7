"""With `n_init=1` the dynamic program supplies the only start, so no search can hide an error."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdiscrim as jd

pytestmark = pytest.mark.filterwarnings("ignore::jaxdiscrim.FitWarning")
ROW_COUNT = 7


def find_least_inertia(values, k, n_trimmed):
    """Over every set of kept rows, and every split of those into k intervals."""
    kept_count = len(values) - n_trimmed
    return min(
        sum(np.var(part) * len(part) for part in np.split(np.array(kept, float), splits))
        for kept in set(itertools.combinations(sorted(values), kept_count))
        for splits in itertools.combinations(range(1, kept_count), k - 1)
    )


@given(
    values=st.lists(
        st.integers(-20, 20) | st.sampled_from([0, 10**12]), min_size=ROW_COUNT, max_size=ROW_COUNT
    ),
    weights=st.lists(st.integers(0, 2), min_size=ROW_COUNT, max_size=ROW_COUNT).filter(
        lambda weights: 6 <= sum(weights) <= 10
    ),
    n_trimmed=st.integers(0, 3),
)
def test_weighted_rows_with_ties_match_brute_force(values, weights, n_trimmed):
    fit = jd.TrimmedKMeans(3, n_trimmed=n_trimmed, n_init=1).fit(values, weights=weights)
    expected = find_least_inertia(np.repeat(values, weights), 3, n_trimmed)
    assert fit.inertia == pytest.approx(expected, rel=1e-9, abs=1e-6)


def test_float32_under_jit_and_vmap_matches_brute_force():
    samples = np.random.default_rng(0).standard_t(2, size=(16, 10)).astype(np.float32)
    counts = np.arange(16) % 4

    def compute_inertia(x, n_trimmed):
        return jd.TrimmedKMeans(3, n_trimmed=n_trimmed, n_init=1).fit(x).inertia

    expected = [find_least_inertia(x, 3, count) for x, count in zip(samples, counts, strict=True)]
    np.testing.assert_allclose(jax.jit(jax.vmap(compute_inertia))(samples, counts), expected, 1e-4)


def test_largest_exact_fit_is_no_worse_than_a_search_in_two_columns():
    for seed in range(5):
        x = np.random.default_rng(seed).standard_t(3, size=(128, 1))
        searched = jd.TrimmedKMeans(8, 0.2).fit(np.c_[x, 0 * x])
        assert jd.TrimmedKMeans(8, 0.2, n_init=1).fit(x).inertia <= searched.inertia * (1 + 1e-12)
