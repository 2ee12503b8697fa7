"""Exact trimming of the highest-cost rows, ties included."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.sharding import Shards, choose_count_dtype
from jaxdiscrim._numerics.kernels.argmin import encode_ordered_bits
from jaxdiscrim._numerics.kernels.bitset import RowBitset
from jaxdiscrim._numerics.kernels.counting import (
    Query,
    bisect_bracket,
    bracket_all_keys,
    bracket_by_histogram,
)
from jaxdiscrim._numerics.kernels.reductions import sum_fused

type Weights = Float[Array, " n"] | None
# The key and the index of the last row that is kept, and the weight trimmed from this row.
type LastRow = tuple[Int[Array, ""], Int[Array, ""], Array]

_MAX_RANKED_ROWS = 256
_MAX_SORTED_ROWS = 2**15


class TrimmingThreshold(Pytree):
    """The trimming boundary. The highest costs are trimmed first, and in a tie the later rows.

    Attributes:
        threshold: The largest cost that is kept, which is infinite if nothing is trimmed.
        last: The index of the last row of that cost that is kept.
        lost: The weight trimmed from this row.
    """

    threshold: Float[Array, ""]
    last: Int[Array, ""]
    lost: Float[Array, ""]

    def kept(
        self, costs: Float[Array, " m"], weights: Weights, rows: Int[Array, " m"]
    ) -> Float[Array, " m"]:
        """The weight that each row keeps, from its stored cost, its weight and its index."""
        keys, threshold_key = encode_ordered_bits(costs), encode_ordered_bits(self.threshold)
        if weights is None:
            return (keys < threshold_key + (rows <= self.last)).astype(costs.dtype)
        is_kept = (keys < threshold_key + (rows <= self.last)) | (weights <= 0)
        return jnp.where(is_kept, weights - (rows == self.last) * self.lost, 0)


def trim_costs(
    costs: Float[Array, " n"],
    weights: Weights,
    n_trimmed: Array,
    shards: Shards,
    guess: ArrayLike = 1.0,
) -> tuple[Float[Array, " n"], Float[Array, ""]]:
    """The kept weight of each row, and the threshold. See `find_threshold` for the arguments."""
    costs = materialize_array(costs)
    trimming = find_threshold(costs, weights, n_trimmed, shards, guess)
    return trimming.kept(costs, weights, shards.get_row_indices(len(costs))), trimming.threshold


def find_threshold(
    costs: Float[Array, " n"],
    weights: Weights,
    n_trimmed: Array,
    shards: Shards,
    guess: ArrayLike,
    *,
    is_repeated: bool = False,
) -> TrimmingThreshold:
    """The threshold that removes a weight of exactly `n_trimmed`.

    Args:
        costs: Non-negative, possibly infinite. Must come from `materialize_array`, or the count
            could be wrong.
        weights: Row frequencies; None counts rows in integers.
        n_trimmed: Less than the total weight.
        shards: How the rows are split.
        guess: The initial estimate of the threshold. It affects only the speed.
        is_repeated: Whether this is a step of a search, whose run time outweighs its compile time.
    """
    strategy = choose_threshold_strategy(len(costs), weights is not None, shards, is_repeated)
    key, last, lost = strategy(make_query(costs, weights, n_trimmed, shards, guess))
    key = key.astype(f"int{8 * costs.dtype.itemsize}")
    return TrimmingThreshold(
        lax.bitcast_convert_type(key, costs.dtype), last, lost.astype(costs.dtype)
    )


def make_query(
    costs: Float[Array, " n"], weights: Weights, n_trimmed: Array, shards: Shards, guess: ArrayLike
) -> Query:
    """The arguments of `find_threshold`, with the costs as integer keys."""
    costs, weights, n_trimmed, guess = lax.stop_gradient((costs, weights, n_trimmed, guess))
    dtype, row_count, keys = costs.dtype, len(costs) * shards.count, encode_ordered_bits(costs)
    if row_count >= 2**31:  # Row indices and counts share the dtype of the keys.
        keys = keys.astype(choose_count_dtype(row_count))
    return Query(
        keys if weights is None else jnp.where(weights > 0, keys, 0),
        weights,
        budget=jnp.asarray(n_trimmed, choose_count_dtype(row_count) if weights is None else dtype),
        start=encode_ordered_bits(jnp.asarray(guess, dtype)).astype(keys.dtype),
        reach=int(2 ** jnp.finfo(dtype).nmant / np.sqrt(4 * row_count)),
        top=int(np.array(np.inf, dtype).view(f"int{8 * dtype.itemsize}")),
        shards=shards,
    )


def choose_threshold_strategy(
    row_count: int, is_weighted: bool, shards: Shards, is_repeated: bool = True
) -> Callable[[Query], LastRow]:
    """The fastest strategy. On a GPU, small inputs come in batches, which loops would stall."""
    if not is_gpu():
        is_ranked = row_count <= _MAX_RANKED_ROWS and not shards.axes and not is_repeated
        return find_threshold_by_ranking if is_ranked else find_threshold_by_bisection
    if not shards.axes and row_count <= _MAX_SORTED_ROWS:
        return find_threshold_by_sorting
    return (
        find_threshold_by_bisection
        if is_weighted or row_count >= 2**31
        else find_threshold_by_histogram
    )


def find_threshold_by_bisection(query: Query) -> LastRow:
    """A few counting passes from the guess for the key; then the same among the rows that tie."""
    key, weight_above = bisect_bracket(query, bracket_all_keys(query))
    rows = query.shards.get_row_indices(len(query.keys))
    row_count = len(rows) * query.shards.count
    tie_query = query._replace(
        keys=jnp.where(query.keys == key, rows, 0).astype(key.dtype),
        budget=query.budget - weight_above,
    )
    bracket = bracket_all_keys(tie_query._replace(top=row_count))
    row, later_weight = bisect_bracket(
        tie_query, bracket._replace(stride=key.dtype.type(query.top))
    )
    return key, row.astype(rows.dtype), tie_query.budget - later_weight


def find_threshold_by_ranking(query: Query) -> LastRow:
    """A comparison of all pairs of rows on one device. With no loop, it is fast to compile."""
    keys, weights, budget = query[:3]
    keys, rows = materialize_array(keys), query.shards.get_row_indices(len(keys))
    weights = jnp.ones(len(keys), budget.dtype) if weights is None else weights
    is_later = jnp.where(rows > rows[:, None], keys >= keys[:, None], keys > keys[:, None])
    weight_after = sum_fused(jnp.where(is_later, weights, 0))

    def select_earlier(a: LastRow, b: LastRow) -> LastRow:
        is_earlier = (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jax.tree.map(functools.partial(lax.select, is_earlier), a, b)

    sentinel = keys.dtype.type(query.top + 1)
    key, row, weight_above = lax.reduce(
        (jnp.where((weight_after <= budget) & (weights > 0), keys, sentinel), rows, weight_after),
        (sentinel, rows.dtype.type(0), budget.dtype.type(0)),
        select_earlier,
        (0,),
    )
    # With no budget this is the last row, from which no weight is trimmed.
    return jnp.where(budget > 0, key, query.top), row, budget - weight_above


def find_threshold_by_histogram(query: Query) -> LastRow:
    """One histogram around the guess, with bisection as the fallback. It takes no weights."""
    return _break_ties(query, *bisect_bracket(query, bracket_by_histogram(query)))


def find_threshold_by_sorting(query: Query) -> LastRow:
    """A sort, for rows on one device."""
    keys, weights, budget = query[:3]
    if weights is None:
        key = lax.sort(keys, is_stable=False).at[len(keys) - 1 - budget].get(mode="clip")
        key = jnp.where(budget > 0, key, query.top)
        return _break_ties(query, key, (keys > key).sum(dtype=budget.dtype))
    keys, rows, weights = lax.sort(
        (keys, query.shards.get_row_indices(len(keys)), weights), num_keys=1
    )
    weight_after = materialize_array(lax.cumsum(jnp.pad(weights[1:], (0, 1))[::-1])[::-1])
    index = ((weight_after <= budget) & (weights > 0)).argmax()
    # With no budget this is the last row, from which no weight is trimmed.
    return jnp.where(budget > 0, keys[index], query.top), rows[index], budget - weight_after[index]


def _break_ties(query: Query, key: Int[Array, ""], weight_above: Int[Array, ""]) -> LastRow:
    """The last unweighted row to keep among those with this key, from a bitset of the ties."""
    shards, ties = query.shards, RowBitset.from_mask(query.keys == key)
    count = ties.count.astype(weight_above.dtype)
    rank = shards.sum(count) - 1 - (query.budget - weight_above)
    rank -= shards.sum_before(count) if shards.axes else 0
    row = shards.get_first_row_index(len(query.keys)) + ties.rows(rank.astype(np.int32)[None])[0]
    return (
        key,
        shards.sum(jnp.where((rank >= 0) & (rank < count), row, 0)),
        jnp.zeros_like(weight_above),
    )
