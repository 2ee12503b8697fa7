"""The nearest centre of each row, and its squared distance."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._execution.blocks import (
    choose_block_rows,
    choose_block_size,
    map_blocks,
    materialize_array,
)
from jaxdiscrim._execution.custom_jvp import attach_surrogate_derivatives
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin, find_first_minimum
from jaxdiscrim._numerics.kernels.bitset import RowBitset
from jaxdiscrim._numerics.kernels.gather import estimate_robust_center, take_rows
from jaxdiscrim._numerics.neighbors.distances import (
    UNROLLED_COLUMNS,
    compute_assigned_costs,
    compute_squared_distances,
    compute_squared_norms,
    sum_squares,
)
from jaxdiscrim._numerics.neighbors.screening import Screen, screen_rows

type Nearest = tuple[Float[Array, " n"], Int[Array, " n"]]
type Strategy = Callable[["Points", Array], Nearest]

_UNROLLED_TERMS = 128  # Centres times columns. More would be slow to compile.
_MAX_DIFFERENCE_TERMS = 2048
_MIN_HALF_PRECISION_ENTRIES = 2**23  # Below this, a second round of rechecks costs more.
# Input rows per row of a recheck block. One block should hold a typical step's undecided rows.
_ROWS_PER_RECHECK, _ROWS_PER_HALF_PRECISION_RECHECK = 256, 12
_MIN_RECHECK_ROWS = 8
_MIN_RESOLVED_COST = 1e-9  # A fraction of a row's squared norm; leaves six digits in float64.


class Points(Pytree):
    """Rows in each layout that a strategy reads. XLA never computes a layout that stays unread.

    Attributes:
        x: The rows as they were given.
        columns: The rows minus `origin`, transposed.
        origin: The origin of the centres. It and later fields are None unless `center` ran.
        norms: The squared lengths of `columns`.
        screen: The screening data, whose squared lengths are computed from `x`.
    """

    x: Float[Array, "n p"]
    columns: Float[Array, "p n"]
    origin: Float[Array, " p"] | None = None
    norms: Float[Array, " n"] | None = None
    screen: Screen | None = None

    @classmethod
    def center(cls, x: Float[Array, "n p"], origin: Float[Array, " p"]) -> Self:
        """The rows, prepared for repeated passes."""
        # On a CPU, transposing in a single block would copy the data twice.
        size = len(x) if is_gpu() else choose_block_rows(8 * len(origin))
        columns = map_blocks(lambda block: (block - origin).T, x, size, out_axis=1)
        screen = Screen.prepare(x - origin, _is_half_precision_faster(x))
        return cls(x, columns, origin, sum_squares(columns), screen)

    def shift_rows(self, rows: Float[Array, "m p"]) -> Float[Array, "m p"]:
        """Rows of `x`, in the coordinates of the centres."""
        return rows if self.origin is None else rows - self.origin


def find_nearest_center(x: Float[Array, "n p"], centers: Float[Array, "k p"]) -> Nearest:
    """`find_nearest`, for a single pass over uncentred rows. Costs are differentiable."""
    centers = jnp.asarray(centers)
    costs, labels = find_nearest(*lax.stop_gradient((Points(x, x.T), centers)))
    if is_gpu():  # Otherwise XLA stores the cost at every centre, to compute the labels later.
        costs, labels = materialize_array((costs, labels))
    return attach_surrogate_derivatives(compute_assigned_costs, costs, x, centers, labels), labels


def find_nearest(points: Points, centers: Float[Array, "k p"]) -> Nearest:
    """The squared distance to the nearest centre, and its index. A tie gives the first index."""
    return choose_distance_strategy(points, centers)(points, centers)


def choose_distance_strategy(points: Points, centers: Float[Array, "k p"]) -> Strategy:
    """The fastest strategy that is precise enough."""
    p = centers.shape[1]
    if centers.size <= _UNROLLED_TERMS and p <= UNROLLED_COLUMNS:
        return find_by_unrolling
    if len(points.x) >= 2**31:  # Rechecks index their rows in int32.
        return find_by_differences
    if points.origin is not None and centers.dtype == np.float64 and not is_gpu():
        return find_by_expansion
    is_narrow = p <= UNROLLED_COLUMNS // (1 if centers.size <= _MAX_DIFFERENCE_TERMS else 2)
    return find_by_differences if is_narrow else find_by_screening


def find_by_unrolling(points: Points, centers: Float[Array, "k p"]) -> Nearest:
    """Direct differences to a few centres."""
    return find_nearest_unrolled(points.columns, centers)


def find_nearest_unrolled(columns: Float[Array, "p n"], centers: Float[Array, "k p"]) -> Nearest:
    """As one unrolled expression, which vectorises where a loop over the centres would not."""

    @jax.jit
    def compute_costs(center: Array) -> Array:
        return compute_squared_distances(columns, center[None])[0]

    def update_nearest(best: Nearest, candidate: tuple[Array, Array]) -> tuple[Nearest, None]:
        costs = compute_costs(candidate[0])
        labels = jnp.where(costs < best[0], candidate[1], best[1])
        # A CPU's minimum is slow, since it propagates NaN. With `select`, a GPU stores every cost.
        min_costs = (
            lax.min(costs, best[0]) if is_gpu() else lax.select(costs < best[0], costs, best[0])
        )
        return (min_costs, labels), None

    first = compute_costs(centers[0]), jnp.zeros(columns.shape[1], jnp.int32)
    candidates = centers[1:], jnp.arange(1, len(centers), dtype=jnp.int32)
    return lax.scan(update_nearest, first, candidates, unroll=True)[0]


def find_by_differences(points: Points, centers: Float[Array, "k p"]) -> Nearest:
    """Direct differences to every centre."""

    def find_in_block(columns: Array) -> Nearest:
        if len(columns) > UNROLLED_COLUMNS:
            distances = compute_squared_norms(columns.T - centers[:, None])
        else:
            distances = compute_squared_distances(columns, centers)
        return find_first_minimum(distances)

    size = choose_block_rows(sum(centers.shape), 2**21 if is_gpu() else 2**17)
    if points.origin is None:  # Its columns are not stored, so transpose a block at a time.
        return map_blocks(lambda rows: find_in_block(rows.T), points.x, size)
    return map_blocks(find_in_block, points.columns, size, axis=-1)


def find_by_screening(points: Points, centers: Float[Array, "k p"]) -> Nearest:
    """A product, with direct differences for near ties and for every cost."""
    return _screen_and_recheck(points, centers, _is_half_precision_faster(points.x))


def _screen_and_recheck(points: Points, centers: Array, is_half_precision: bool) -> Nearest:
    # Rounding grows with the distance from the origin, which one outlying centre must not move.
    origin = estimate_robust_center(centers, None, Shards(), 7) if points.origin is None else 0

    def screen_block(block: tuple[Array, Screen | None]) -> tuple[Nearest, Array]:
        x = points.shift_rows(block[0])
        screen = block[1] or Screen.prepare(x - origin, is_half_precision)
        labels, is_decided = screen_rows(x, centers, origin, screen)
        return (compute_assigned_costs(x, centers, labels), labels), is_decided

    size = choose_block_rows(sum(centers.shape), 2**23 if is_gpu() else 2**21)
    nearest, is_decided = map_blocks(screen_block, (points.x, points.screen), size)
    return _recheck_rows(points, centers, nearest, is_decided, is_half_precision)


def _recheck_rows(
    points: Points,
    centers: Float[Array, "k p"],
    nearest: Nearest,
    is_decided: Bool[Array, " n"],
    is_half_precision: bool = False,
) -> Nearest:
    """Recompute undecided rows: after float16 by a full-precision product, else by differences."""

    def update_rows(nearest: Nearest, rows: Array, _: Array) -> Nearest:
        x = points.shift_rows(take_rows(points.x, rows, Shards()))
        if is_half_precision:
            rechecked = _screen_and_recheck(Points(x, x.T), centers, False)
        else:
            rechecked = find_by_differences(Points(x, x.T), centers)
        return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="clip"), nearest, rechecked)

    if is_half_precision:
        size = len(points.x) // _ROWS_PER_HALF_PRECISION_RECHECK
    else:
        size = min(len(points.x) // _ROWS_PER_RECHECK, choose_block_size(centers.size, 2**21))
    return RowBitset.from_mask(~is_decided).fold(update_rows, nearest, max(size, _MIN_RECHECK_ROWS))


def find_by_expansion(points: Points, centers: Float[Array, "k p"]) -> Nearest:
    """Labels and costs from a product, for search steps: centred float64 is precise enough."""
    (k, p), n = centers.shape, len(points.x)
    doubled, center_norms = 2 * centers, lax.square(centers).sum(axis=1, keepdims=True)

    def find_in_block(block: tuple[Array, Array]) -> PackedArgmin:
        return PackedArgmin.from_costs(jnp.maximum(block[1] + center_norms - doubled @ block[0], 0))

    # A block is a copy, which for wide rows costs more than it saves until the product is large.
    size = n if k <= p and n <= choose_block_rows(k, 2**21) else choose_block_rows(k + p)
    argmin = map_blocks(find_in_block, (points.columns, points.norms), size, axis=-1)
    is_decided = argmin.costs / _MIN_RESOLVED_COST >= points.norms
    return _recheck_rows(points, centers, (argmin.costs, argmin.labels), is_decided)


def _is_half_precision_faster(x: Array) -> bool:
    return is_gpu() and x.size >= _MIN_HALF_PRECISION_ENTRIES
