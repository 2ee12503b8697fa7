"""Every strategy for the trimming threshold, against a stable sort."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdiscrim._execution.platforms import use_platform
from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._numerics.kernels import counting, selection
from tests.devices import make_cpu_mesh

N = 24
COSTS = st.sampled_from([0.0, 1.0, 2.0, np.inf]) | st.floats(2.0**-60, 2.0**60, width=32)
STRATEGIES = [
    (strategy, is_weighted)
    for strategy in ("bisection", "histogram", "ranking", "sorting")
    for is_weighted in (False, True)
    if (strategy, is_weighted) != ("histogram", True)
]


@functools.cache
def make_trim(strategy, shards=None):
    def trim(costs, weights, n_trimmed, guess):
        with pytest.MonkeyPatch.context() as patch:
            forced = getattr(selection, f"find_threshold_by_{strategy}")
            patch.setattr(selection, "choose_threshold_strategy", lambda *_: forced)
            return selection.trim_costs(costs, weights, n_trimmed, Shards(shards or ()), guess)

    if shards:
        rows, replicated = jax.P(shards), jax.P()
        specs = {"in_specs": (rows, rows, replicated, replicated), "out_specs": (rows, replicated)}
        mesh = make_cpu_mesh(kind=jax.sharding.AxisType.Auto)
        return jax.jit(jax.shard_map(trim, mesh=mesh, check_vma=False, **specs))
    return jax.jit(trim)


def assert_equals_stable_sort(result, costs, counts, n_trimmed):
    rows = np.repeat(np.arange(len(costs)), counts)
    kept_rows = rows[np.argsort(costs[rows], kind="stable")][: len(rows) - n_trimmed]
    np.testing.assert_array_equal(result[0], np.bincount(kept_rows, minlength=len(costs)))
    assert float(result[1]) == (costs[kept_rows[-1]] if n_trimmed else np.inf)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("strategy", "is_weighted"), STRATEGIES)
@settings(max_examples=60)
@given(
    costs=st.lists(COSTS, min_size=N, max_size=N),
    weights=st.lists(st.integers(0, 3), min_size=N, max_size=N).filter(any),
    share=st.floats(0, 0.999),
    guess=COSTS,
)
def test_trimming_equals_a_stable_sort_of_repeated_rows(
    strategy, is_weighted, dtype, costs, weights, share, guess
):
    costs, counts = np.array(costs, dtype), np.array(weights) if is_weighted else np.ones(N, int)
    n_trimmed, weights = int(share * counts.sum()), counts.astype(dtype) if is_weighted else None
    with jax.enable_x64(dtype == np.float64):
        result = make_trim(strategy)(costs, weights, n_trimmed, guess)
    assert_equals_stable_sort(result, costs, counts, n_trimmed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shards", [None, ("rows",)])
def test_histogram_is_exact_for_ties_near_ties_and_bad_guesses(dtype, shards):
    rng, n = np.random.default_rng(0), 140_000
    smooth = rng.chisquare(3, n).astype(dtype)
    near_ties = 1 + rng.integers(40, size=n).astype(dtype) * np.finfo(dtype).eps
    for costs in (smooth, smooth.round(1), near_ties, np.ones(n, dtype)):
        threshold = np.quantile(costs, 0.9)
        for factor in (1, 1.001, 0.9, 1.3, 1e-20, 0, np.inf, np.nan):
            with jax.enable_x64(dtype == np.float64):
                result = make_trim("histogram", shards)(costs, None, n // 10, threshold * factor)
            assert_equals_stable_sort(result, costs, np.ones(n, int), n // 10)


@pytest.mark.parametrize(("guess", "scale"), [(0, 1e30), (np.inf, 1e-30)])
def test_bisection_takes_few_passes_from_the_worst_guess(guess, scale, monkeypatch):
    passes = []

    def count_pass(_, value):
        jax.debug.callback(lambda: passes.append(1))
        return value

    monkeypatch.setattr(Shards, "max", count_pass)
    monkeypatch.setattr(counting, "_run_bisection", counting._run_bisection.__wrapped__)
    costs = np.float32(scale * np.random.default_rng(0).chisquare(3, 5000))
    result = make_trim.__wrapped__("bisection")(costs, None, 500, guess)
    assert_equals_stable_sort(result, costs, np.ones(5000, int), 500)
    jax.effects_barrier()
    assert 0 < len(passes) <= 64


@pytest.mark.parametrize(
    ("row_count", "is_weighted", "axes", "expected"),
    [
        (100, True, (), "sorting"),
        (5000, False, (), "sorting"),
        (5000, False, ("rows",), "histogram"),
        (10**6, False, (), "histogram"),
        (10**6, True, (), "bisection"),
    ],
)
def test_strategy_follows_platform_and_shape(row_count, is_weighted, axes, expected):
    for platform, name in (("gpu", expected), ("cpu", "bisection")):
        with use_platform(platform):
            strategy = selection.choose_threshold_strategy(row_count, is_weighted, Shards(axes))
        assert strategy.__name__ == f"find_threshold_by_{name}"
