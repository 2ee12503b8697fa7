"""Sums over many rows: per group, and of outer products."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Real

from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._numerics.kernels.gather import take_clipped
from jaxdiscrim._numerics.kernels.reductions import reduce_fused, sum_together

type Sums = tuple[Float[Array, " k"], Float[Array, "k p"]]

_MAX_GROUPS_FOR_PRODUCT = 12
_MAX_GROUPS_FOR_REDUCTION, _MAX_COLUMNS_FOR_REDUCTION, _MAX_ROWS_FOR_REDUCTION = 8, 32, 2**14
_MAX_CPU_MASKED_MINIMA, _MAX_GPU_MASKED_MINIMA = 8, 64
_GPU_BIN_ENTRIES = 2**19
_MIN_BLOCKED_ORDER = 64
_ROWS_PER_SPLIT = 2048
_MAX_REDUCED_ENTRIES, _MAX_SPLIT_ENTRIES = 64, 2**16


class GroupedRows(NamedTuple):
    """Weighted rows, each in one of `k` groups.

    Attributes:
        origins: The point subtracted from each group's rows, or None for zero.
        columns: `x.T`, if that is stored too.
    """

    x: Float[Array, "n p"]
    labels: Int[Array, " n"]
    weights: Float[Array, " n"]
    origins: Float[Array, "k p"] | None = None
    columns: Float[Array, "p n"] | None = None

    @property
    def offsets(self) -> Float[Array, "n p"]:
        if self.origins is None:
            return self.x
        return self.x - take_clipped(self.origins, self.labels)


def sum_groups(rows: GroupedRows, k: int) -> Sums:
    """The total weight and the weighted sum of the rows in each of `k` groups."""
    n, p = rows.x.shape
    return choose_sum_strategy(n, p, k, rows.columns is not None)(rows, k)


def choose_sum_strategy(
    n: int, p: int, k: int, has_columns: bool
) -> Callable[[GroupedRows, int], Sums]:
    """The fastest strategy. Over many rows that are not stored by column, a reduction is slow."""
    if not is_gpu():
        return sum_by_product if k <= max(_MAX_GROUPS_FOR_PRODUCT, p // 2) else sum_by_scatter
    is_small = k <= _MAX_GROUPS_FOR_REDUCTION and p <= _MAX_COLUMNS_FOR_REDUCTION
    has_fast_column_access = has_columns or n <= _MAX_ROWS_FOR_REDUCTION
    return sum_by_reduction if is_small and has_fast_column_access else sum_by_scatter


def sum_by_product(rows: GroupedRows, k: int) -> Sums:
    """A product with the membership matrix."""
    is_member = rows.labels == jnp.arange(k, dtype=rows.labels.dtype)[:, None]
    sums = jnp.where(is_member, rows.weights, 0) @ _append_ones(rows.offsets, axis=1)
    return sums[:, -1], sums[:, :-1]


def sum_by_scatter(rows: GroupedRows, k: int) -> Sums:
    """A scatter, whose cost does not grow with the number of groups."""
    weighted = _append_ones(rows.offsets, axis=1) * rows.weights[:, None]
    n, width = weighted.shape
    # Copies of the bins reduce a GPU's contention, and the rounding of its long running sums.
    copy_count = max(min(_GPU_BIN_ENTRIES // (k * width), n // (16 * k)), 1) if is_gpu() else 1
    bins = jnp.maximum(rows.labels, 0)  # Invalid data have the label -1; their sums are not used.
    if copy_count > 1:
        bins = bins * copy_count + jnp.arange(n, dtype=bins.dtype) % copy_count
    sums = jax.ops.segment_sum(weighted, bins, k * copy_count, mode="promise_in_bounds")
    sums = sums.reshape(k, copy_count, width).sum(axis=1)
    return sums[:, -1], sums[:, :-1]


def sum_by_reduction(rows: GroupedRows, k: int) -> Sums:
    """One pass over the columns with an operand per group, so no group contends for a bin."""
    columns = rows.x.T if rows.columns is None else rows.columns
    sizes, totals = [], []
    for group in range(k):
        offsets = columns if rows.origins is None else columns - rows.origins[group, :, None]
        sizes.append(jnp.where(rows.labels == group, rows.weights, 0))
        totals.append(jnp.where(rows.labels == group, rows.weights * offsets, 0))
    return jnp.stack(sum_together(tuple(sizes), 0)), jnp.stack(sum_together(tuple(totals), 1))


def find_group_minima(values: Real[Array, " n"], labels: Int[Array, " n"], k: int) -> Array:
    """The minimum in each of `k` groups. An empty group gets an upper bound of all values."""
    if k <= (_MAX_GPU_MASKED_MINIMA if is_gpu() else _MAX_CPU_MASKED_MINIMA):
        limits = (jnp.iinfo if values.dtype.kind == "i" else jnp.finfo)(values.dtype)
        is_member = labels == jnp.arange(k, dtype=labels.dtype)[:, None]
        return reduce_fused(jnp.where(is_member, values, limits.max), limits.max, lax.min)
    return jax.ops.segment_min(values, labels, k)


def sum_outer_products(left: Float[Array, "m n"], right: Float[Array, "n q"]) -> Array:
    """`left @ right`, where n may be far larger than the result."""
    return choose_product_strategy(len(left), *right.shape)(left, right)


def choose_product_strategy(m: int, n: int, q: int) -> Callable[[Array, Array], Array]:
    """A GPU parallelises a product over its result's entries, so a small result leaves it idle."""
    if is_gpu() and m * q <= _MAX_REDUCED_ENTRIES:
        return multiply_by_reduction
    is_long = n >= 8 * _ROWS_PER_SPLIT and m * q <= _MAX_SPLIT_ENTRIES
    return multiply_in_splits if is_gpu() and is_long else jnp.matmul


def multiply_by_reduction(left: Float[Array, "m n"], right: Float[Array, "n q"]) -> Array:
    """Elementwise, for a result that is smaller than one tile of a matrix kernel."""
    return (left[:, None] * right.T).sum(axis=2)


def multiply_in_splits(left: Float[Array, "m n"], right: Float[Array, "n q"]) -> Array:
    """A batch of products over ranges of n, and then their sum."""

    def split_rows(rows: Array) -> Array:
        padded = jnp.pad(rows, ((0, -len(rows) % _ROWS_PER_SPLIT), (0, 0)))
        return padded.reshape(-1, _ROWS_PER_SPLIT, rows.shape[1])

    return jnp.einsum("bnm,bnq->bmq", split_rows(left.T), split_rows(right)).sum(axis=0)


def compute_weighted_gram(
    x: Float[Array, "n p"], weights: Float[Array, " n"] | None
) -> Float[Array, "p p"]:
    """The sum over the rows of w x x'. With no weights, the product stores a single operand."""
    weighted = (x if weights is None else x * weights[:, None]).T
    if x.shape[1] < _MIN_BLOCKED_ORDER:
        return sum_outer_products(weighted, x)
    upper = multiply_upper_blocks(weighted, x, x.shape[1] // 2)
    return jnp.triu(upper) + jnp.triu(upper, 1).T


def multiply_upper_blocks(
    left: Float[Array, "m n"], right: Float[Array, "n m"], split: int
) -> Array:
    """`left @ right`, of which the block below and to the left of `split` may be left as zeros."""
    if is_gpu() and len(left) ** 2 <= _MAX_SPLIT_ENTRIES:  # Copies of the halves would cost more.
        return sum_outer_products(left, right)
    lower = jnp.pad(sum_outer_products(left[split:], right[:, split:]), ((0, 0), (split, 0)))
    return jnp.concatenate([sum_outer_products(left[:split], right), lower])


def _append_ones(matrix: Array, axis: int) -> Array:
    return lax.pad(matrix, jnp.ones((), matrix.dtype), [(0, int(i == axis), 0) for i in range(2)])


def sum_scatters(
    columns: Float[Array, "p n"], members: Float[Array, "k n"], centers: Float[Array, "k p"]
) -> tuple[Float[Array, " k"], Float[Array, "k p"], Float[Array, "k p p"]]:
    """Each group's total weight, and its first and second moments about its centre.

    Centring one factor of the product is enough to avoid cancellation, and leaves the other
    common to all groups, so that a single matrix product computes all sums.
    """
    extended = _append_ones(columns, axis=0)
    offsets = extended - jnp.pad(centers, ((0, 0), (0, 1)))[:, :, None]
    weighted = members[:, None] * offsets
    sums = sum_outer_products(lax.collapse(weighted, 0, 2), extended.T)
    sums = sums.reshape(len(centers), len(extended), len(extended))
    first = sums[:, :-1, -1]
    return sums[:, -1, -1], first, sums[:, :-1, :-1] - first[:, :, None] * centers[:, None]
