"""The global optimum of trimmed k-means in one column, by dynamic programming.

Its clusters are disjoint intervals of the sorted rows. The time is of order k t n^2, for t trimmed
rows out of n.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdiscrim._execution.buckets import choose_bucket_size
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin
from jaxdiscrim._numerics.kernels.gather import take_clipped
from jaxdiscrim._numerics.kernels.reductions import reduce_fused
from jaxdiscrim._trimming.rows import Rows

MAX_EXACT_ROWS, MAX_EXACT_CLUSTERS = 128, 8

# For each prefix of the rows: its least inertia, and the first row and the end of each cluster.
type Prefixes = tuple[Float[Array, "*k n"], Int[Array, "*k n 2 k"]]


def find_optimal_centers(rows: Rows, k: int, n_active: Int[Array, ""]) -> Float[Array, "k 1"]:
    """The first `n_active` centres are optimal, and the others are meaningless.

    That holds if the weights are integers whose total is at most the bucket size of the rows.
    Otherwise the centres are optimal for a systematic sample of that size.
    """
    sample, dtype = rows.sample, rows.columns.dtype
    capacity, size = choose_bucket_size(sample.n_rows), jnp.asarray(sample.size, dtype)
    is_exact = (rows.shards.max((sample.row_weights % 1).max()) == 0) & (size <= capacity)
    count, indices = jnp.where(is_exact, size, capacity), np.arange(capacity, dtype=np.int32)
    values = rows.draw((indices.astype(dtype) + 0.5) / count)[:, 0]
    values = lax.sort(jnp.where(indices < count, values, jnp.inf), is_stable=False)
    n_trimmed = jnp.clip(jnp.round(rows.n_trimmed * (count / size)), 0, count - 1).astype(np.int32)

    bounds = _find_intervals(_tabulate_inertias(values), k, n_trimmed)
    first_rows, ends = take_clipped(take_clipped(bounds, n_active - 1), count.astype(np.int32))
    is_member = (first_rows[:, None] <= indices) & (indices < ends[:, None])
    totals = jnp.where(is_member, values, 0).sum(axis=1)
    return (totals / jnp.maximum(ends - first_rows, 1).astype(dtype))[:, None]


def _tabulate_inertias(values: Float[Array, " n"]) -> Float[Array, "n+1 n"]:
    """At (end, first), the inertia of `values[first:end]`, or infinity if that is empty.

    Welford's update keeps the digits that an outlier would take from prefix sums.
    """
    indices = jnp.arange(len(values), dtype=values.dtype)

    def add_row(moments: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        (means, inertias), (value, index) = moments, row
        counts = index - indices + 1
        offsets = jnp.where(counts > 1, value - means, 0)
        shifts = offsets / jnp.maximum(counts, 1)
        inertias += offsets * (offsets - shifts)
        return jnp.stack([means + shifts, inertias]), jnp.where(counts > 0, inertias, jnp.inf)

    table = lax.scan(add_row, jnp.stack([values, jnp.zeros_like(values)]), (values, indices))[1]
    return jnp.pad(jnp.fmin(table, jnp.inf), ((1, 0), (0, 0)), constant_values=jnp.inf)


def _find_intervals(
    inertias: Float[Array, "n+1 n"], k: int, n_trimmed: Int[Array, ""]
) -> Int[Array, "k n+1 2 k"]:
    """The best clusters of each prefix with `n_trimmed` rows trimmed, for 1 to k clusters."""
    n, dtype = inertias.shape[1], inertias.dtype
    ends = jnp.arange(n + 1, dtype=np.int32)

    def add_cluster(fewer: Prefixes, layer: tuple[Array, Prefixes]) -> tuple[Prefixes, Prefixes]:
        """A prefix ends in its last cluster, or in a trimmed row."""
        cluster_index, (trimmed_costs, trimmed_bounds) = layer
        packed = PackedArgmin.pack(fewer[0][:-1] + inertias, ends[:-1], n).packed
        best = PackedArgmin(reduce_fused(packed, np.iinfo(packed.dtype).max, lax.min), n)
        own_bounds = jnp.stack([best.labels, ends], axis=1)[:, :, None]
        is_own = np.arange(k, dtype=np.int32) == cluster_index
        bounds = jnp.where(is_own, own_bounds, take_clipped(fewer[1], best.labels))
        # The packed cost has lost its lowest bits.
        costs = take_clipped(fewer[0], best.labels) + take_clipped(
            inertias.ravel(), ends * n + best.labels
        )
        is_trimmed = trimmed_costs < costs
        prefixes = (
            jnp.minimum(trimmed_costs, costs),
            jnp.where(is_trimmed[:, None, None], trimmed_bounds, bounds),
        )
        return prefixes, prefixes

    def trim_row(trimmed_count: Array, previous: Prefixes) -> Prefixes:
        extended = (
            jnp.pad(previous[0][:, :-1], ((0, 0), (1, 0)), constant_values=jnp.inf),
            jnp.pad(previous[1][:, :-1], ((0, 0), (1, 0), (0, 0), (0, 0))),
        )
        all_trimmed = jnp.where(ends == trimmed_count, 0, jnp.inf).astype(dtype), previous[1][0] * 0
        return lax.scan(add_cluster, all_trimmed, (jnp.arange(k, dtype=np.int32), extended))[1]

    initial = jnp.full((k, n + 1), jnp.inf, dtype), jnp.zeros((k, n + 1, 2, k), np.int32)
    return lax.fori_loop(np.int32(0), n_trimmed + 1, trim_row, initial)[1]
