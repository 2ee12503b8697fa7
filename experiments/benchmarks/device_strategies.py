"""Every strategy of each primitive, at shapes on both sides of the rule that chooses among them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from experiments.benchmarks.device_jobs import draw_groups, scale_count
from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._numerics.kernels import segment_sums, selection
from jaxdiscrim._numerics.linalg import factorizations, small_matrices
from jaxdiscrim._numerics.neighbors import nearest


class Comparison(NamedTuple):
    """Calls by the name of their strategy, and the name that the library chooses."""

    name: str
    calls: dict[str, Callable[[], Any]]
    chosen: str


def bind_strategies(
    name: str, run: Callable[..., Any], strategies: list[Any], chosen: Any, *args: Any
) -> Comparison:
    """Time `run(strategy, *args)`."""
    calls = {
        strategy.__name__: functools.partial(jax.jit(functools.partial(run, strategy)), *args)
        for strategy in strategies
    }
    return Comparison(name, calls, getattr(chosen, "func", chosen).__name__)


def compare_distances(n: int, p: int, k: int) -> Comparison:
    x = draw_groups(n, p, 1)[0]
    points = jax.jit(nearest.Points.center)(x, jnp.zeros(p))
    strategies = [nearest.find_by_differences, nearest.find_by_screening]
    strategies += [nearest.find_by_unrolling] * (k * p <= 512)
    chosen = nearest.choose_distance_strategy(points, x[:k])
    name = f"Nearest centre, {n:,} x {p}, k = {k}"
    return bind_strategies(name, lambda find, *args: find(*args), strategies, chosen, points, x[:k])


def compare_thresholds(batch_size: int, n: int) -> Comparison:
    costs = draw_groups(batch_size, n, 1)[0] ** 2

    def run(strategy: Any, costs: jax.Array) -> Any:
        def find_threshold(
            costs: jax.Array,
        ) -> Any:  # 2.7055 is the quantile, so the guess is close.
            return strategy(selection.make_query(costs, None, n // 10, Shards(), 2.7))

        return jax.vmap(find_threshold)(costs) if batch_size > 1 else find_threshold(costs[0])

    strategies = [selection.find_threshold_by_bisection, selection.find_threshold_by_sorting]
    strategies += [selection.find_threshold_by_histogram] * (n > 10**4)
    chosen = selection.choose_threshold_strategy(n, False, Shards())
    return bind_strategies(f"Threshold, {batch_size:,} x {n:,}", run, strategies, chosen, costs)


def compare_sums(n: int, p: int, k: int) -> Comparison:
    x, labels = draw_groups(n, p, k)

    def run(strategy: Any, x: jax.Array, columns: jax.Array, labels: jax.Array) -> Any:
        weights = (labels > 0).astype(x.dtype)
        return strategy(segment_sums.GroupedRows(x, labels, weights, x[:k], columns), k)

    strategies = [segment_sums.sum_by_product, segment_sums.sum_by_scatter] + [
        segment_sums.sum_by_reduction
    ] * (k <= 32)
    name, chosen = (
        f"Group sums, {n:,} x {p}, k = {k}",
        segment_sums.choose_sum_strategy(n, p, k, True),
    )
    return bind_strategies(name, run, strategies, chosen, x, x.T, labels)


def compare_products(n: int, p: int) -> Comparison:
    strategies, chosen = (
        [jnp.matmul, segment_sums.multiply_in_splits]
        + [segment_sums.multiply_by_reduction] * (p <= 32),
        segment_sums.choose_product_strategy(p, n, p),
    )
    name, x = f"Scatter matrix, {n:,} x {p}", draw_groups(n, p, 1)[0]
    return bind_strategies(name, lambda multiply, x: multiply(x.T, x), strategies, chosen, x)


def compare_factorizations(count: int, k: int, name: str) -> Comparison:
    library, elementwise, max_order = {
        "Cholesky": (jnp.linalg.cholesky, small_matrices.compute_cholesky, "MAX_UNROLLED_ORDER"),
        "Eigenpairs": (jnp.linalg.eigh, small_matrices.compute_eigenpairs, "MAX_JACOBI_ORDER"),
    }[name]
    factors = draw_groups(count, 2 * k * k, 1)[0].reshape(count, k, 2 * k)
    matrices, max_order = factors @ factors.mT, getattr(factorizations, max_order)
    chosen = factorizations.choose_factorization(library, elementwise, max_order, matrices.shape)
    name, strategies = f"{name}, {count:,} x {k} x {k}", [library, elementwise]
    return bind_strategies(name, lambda factorize, a: factorize(a), strategies, chosen, matrices)


def generate_comparisons() -> Iterator[Comparison]:
    for n, p, k in [(1e7, 10, 5), (1e6, 16, 100), (1e6, 32, 100), (1e6, 256, 256)]:
        yield compare_distances(scale_count(n), p, k)
    for batch_size, n in [(2e5, 100), (2e4, 500), (64, 16_000)]:
        yield compare_thresholds(max(scale_count(batch_size), 2), n)
    for n in (1e6, 1e8):
        yield compare_thresholds(1, scale_count(n))
    for n, p, k in [(1e7, 10, 5), (1e7, 10, 16), (1e6, 256, 256)]:
        yield compare_sums(scale_count(n), p, k)
    for n, p in [(1e7, 4), (1e7, 8), (1e7, 30), (1e6, 256)]:
        yield compare_products(scale_count(n), p)
    for name, k in [("Cholesky", 2), ("Cholesky", 8), ("Eigenpairs", 2), ("Eigenpairs", 5)]:
        yield compare_factorizations(scale_count(1e5), k, name)
