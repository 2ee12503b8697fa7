"""Gathering a small number of rows from arrays that may be sharded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.sharding import Shards, choose_count_dtype
from jaxdiscrim._numerics.kernels.reductions import accumulate_values, reduce_fused

_MAX_RANKED_ROWS = 32  # XLA splits a longer sum into several kernels.


def take_clipped(values: Array, indices: Int[Array, "..."]) -> Array:
    """`values[indices]`, with the indices clamped to the first axis. It is also faster to trace."""
    if not indices.ndim:
        return lax.dynamic_index_in_dim(
            values, indices, keepdims=False, allow_negative_indices=False
        )
    dimensions = lax.GatherDimensionNumbers(
        tuple(range(indices.ndim, indices.ndim + values.ndim - 1)), (0,), (0,)
    )
    return lax.gather(
        values, lax.expand_dims(indices, (-1,)), dimensions, (1, *values.shape[1:]), mode="clip"
    )


def take_rows(tree: Any, rows: Int[Array, " m"], shards: Shards) -> Any:
    """The rows with these global indices, on every device."""

    def gather_rows(array: Array) -> Array:
        if not shards.axes:
            return take_clipped(array, rows)
        local = rows - shards.get_first_row_index(len(array))
        gathered = take_clipped(array, local)
        is_local = ((local >= 0) & (local < len(array))).reshape(-1, *[1] * (array.ndim - 1))
        return shards.sum(jnp.where(is_local, gathered, jnp.zeros_like(gathered)))

    return jax.tree.map(gather_rows, tree)


def find_rows_at(
    positions: Float[Array, " m"], mass: Float[Array, " n"] | None, n_rows: int, shards: Shards
) -> Int[Array, " m"]:
    """The row at each position in [0, 1), with row intervals proportional to `mass`.

    Uniform positions therefore draw rows by mass. None means `n_rows` equal masses.
    """
    if mass is None:
        return jnp.minimum((positions * n_rows).astype(choose_count_dtype(n_rows)), n_rows - 1)
    cumulative_mass = accumulate_values(mass)
    targets = positions * shards.sum(cumulative_mass[-1])
    if shards.axes:
        targets -= shards.sum_before(cumulative_mass[-1])
    preceding_count = count_at_most(cumulative_mass, targets)
    return jnp.minimum(shards.sum(preceding_count.astype(choose_count_dtype(n_rows))), n_rows - 1)


def count_at_most(sorted_values: Array, targets: Array) -> Int[Array, " m"]:
    """`searchsorted` from the right, in a third of the time to compile."""
    n, integer = len(sorted_values), choose_count_dtype(len(sorted_values))
    if n * len(targets) <= 2**16:
        sorted_values = materialize_array(sorted_values)
        return reduce_fused((sorted_values <= targets[:, None]).astype(integer), 0, lax.add)
    if is_gpu():
        return _count_by_wide_strides(materialize_array(sorted_values), targets)

    def try_stride(count: Array, stride: Any) -> tuple[Array, None]:
        candidate_count = lax.min(count + stride, integer(n))
        value = sorted_values.at[candidate_count - 1].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return lax.select(value <= targets, candidate_count, count), None

    strides = 2 ** np.arange(n.bit_length(), dtype=integer)[::-1]
    return lax.scan(try_stride, jnp.zeros(len(targets), integer), strides)[0]


def _count_by_wide_strides(sorted_values: Array, targets: Array) -> Int[Array, " m"]:
    """Each level of a search is a kernel on a GPU, so it tries 16 strides at once."""
    n, integer = len(sorted_values), choose_count_dtype(len(sorted_values))
    count = jnp.zeros(len(targets), integer)
    for shift in reversed(range(0, n.bit_length(), 4)):
        steps = np.arange(1, min(16, (n >> shift) + 1), dtype=integer)[:, None] << shift
        values = sorted_values.at[count + steps - 1].get(mode="clip", wrap_negative_indices=False)
        count += ((values <= targets) & (steps <= n - count)).sum(axis=0, dtype=integer) << shift
    return count


def estimate_robust_center(
    x: Float[Array, "n p"], weights: Float[Array, " n"] | None, shards: Shards, n_rows: int = 31
) -> Float[Array, " p"]:
    """The median of each column over `n_rows` evenly spaced rows."""
    positions = jnp.asarray((np.arange(n_rows) + 0.5) / n_rows, x.dtype)
    rows = find_rows_at(positions, lax.stop_gradient(weights), len(x) * shards.count, shards)
    sampled_rows = take_rows(x, rows, shards)
    # In a batch, XLA can take minutes to compile a comparison of all pairs for a GPU.
    if is_gpu() or n_rows > _MAX_RANKED_ROWS:
        return jnp.sort(sampled_rows, axis=0, stable=False)[n_rows // 2]
    ranks = (sampled_rows[:, None] < sampled_rows).sum(axis=0, dtype=jnp.int32)
    return jnp.where(ranks <= n_rows // 2, sampled_rows, -jnp.inf).max(axis=0)
