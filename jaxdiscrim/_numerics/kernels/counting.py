"""A weighted order statistic of integer keys, by counting. Only counts cross devices."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._numerics.kernels.packing import stack_scalars

_MARGIN = np.float32(1 / 8)
_WEIGHT_INDICES = 2, 3, 5  # In the state of a bisection.
_BIN_COUNT = 2**16
_WINDOW_HALF_WIDTHS = 128  # Only the rows within the window cost an atomic addition.


class Query(NamedTuple):
    """A request for the smallest key with at most `budget` weight above it.

    Attributes:
        keys: From 0 to `top`.
        weights: None counts the keys in integers.
        start: An initial estimate of the result, which affects only the speed.
        reach: The typical error of a good estimate.
        top: The result if `budget` is zero.
    """

    keys: Int[Array, " n"]
    weights: Float[Array, " n"] | None
    budget: Array
    start: Int[Array, ""]
    reach: int
    top: int
    shards: Shards


class Bracket(NamedTuple):
    """An inclusive range that contains the result of a `Query`.

    Attributes:
        above: The weight above `high`.
        beyond: The weight from `low` upwards, or zero if that is unknown.
        stride: The maximum distance of the next pivot from `start`.
    """

    low: Int[Array, ""]
    high: Int[Array, ""]
    above: Array
    beyond: Array
    stride: Int[Array, ""]


def bracket_all_keys(query: Query) -> Bracket:
    """The bracket that takes no pass over the keys."""
    integer, zero = query.keys.dtype.type, jnp.zeros_like(query.budget)
    low = lax.select(query.budget > 0, integer(0), integer(query.top))
    return Bracket(low, integer(query.top), zero, zero, integer(0))


def bracket_by_histogram(query: Query) -> Bracket:
    """One bin of a window around `start`; or, if the result is outside, all keys on one side of it.

    The keys must be unweighted: atomic additions of floats round differently on each run.
    """
    keys, _, budget, start, guess_error, max_key, shards = query
    integer, bin_count = keys.dtype.type, _BIN_COUNT
    bin_width = max(_WINDOW_HALF_WIDTHS * guess_error // bin_count, 1)
    width = bin_width * bin_count
    window_start = lax.clamp(integer(1), start - width // 2, integer(max_key - width))
    bins = jnp.where(
        keys < window_start, bin_count, lax.div(keys - window_start, integer(bin_width))
    )
    counts = jnp.zeros(bin_count, budget.dtype).at[bins].add(1, mode="drop")
    counts = shards.sum(jnp.append(counts, (keys >= window_start + width).sum(dtype=budget.dtype)))

    suffix_counts = lax.cumsum(counts[::-1])[
        ::-1
    ]  # XLA can take quadratic time for `reverse=True`.
    index = (suffix_counts > budget).sum(dtype=keys.dtype)
    is_below, is_above = index == 0, (index > bin_count) | (budget <= 0)
    low = jnp.where(is_below, 0, window_start + (index - 1) * bin_width)
    return Bracket(
        low=jnp.where(budget > 0, low, max_key),
        high=jnp.where(is_above, max_key, window_start + index * bin_width - 1),
        above=jnp.where(is_above, 0, suffix_counts.at[index].get(mode="clip")),
        beyond=jnp.where(is_below, 0, suffix_counts[index - 1]),
        stride=integer(min(2 * width, max_key)),
    )


def bisect_bracket(query: Query, bracket: Bracket) -> tuple[Int[Array, ""], Array]:
    """The key that satisfies `query`, and the weight above it.

    An exponential search from `start` is followed by interpolation search. Both bounds are moved
    to existing keys, so ties end the search early.
    """
    keys, weights, budget, start, guess_error, max_key, shards = query
    state = _pack_state((*bracket, budget, start), keys.dtype)
    state = _run_bisection(state, keys, weights, shards, guess_error, max_key)
    _, high, weight_above, *_ = _unpack_state(state, weights)
    return high, weight_above.astype(budget.dtype)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _run_bisection(
    state: Int[Array, "7"],
    keys: Int[Array, " n"],
    weights: Float[Array, " n"] | None,
    shards: Shards,
    guess_error: int,
    max_key: int,
) -> Int[Array, "7"]:
    """XLA compiles a kernel for each array of a loop's state, and equal kernels only once.

    So the state is one array, and it includes all the scalars in which two queries may differ.
    """
    integer = keys.dtype.type
    weight_type = integer if weights is None else weights.dtype.type

    def narrow_bracket(state: Array) -> Array:
        low, high, weight_above, weight_from_low, stride, budget, start = _unpack_state(
            state, weights
        )
        # Interpolate between the weights at the bounds, keeping `_MARGIN` from each bound.
        fraction = (weight_from_low - budget).astype(np.float32) / (
            weight_from_low - weight_above
        ).astype(np.float32)
        fraction = lax.select(
            weight_from_low > 0, lax.clamp(_MARGIN, fraction, 1 - _MARGIN), np.float32(0.5)
        )
        middle = low + (fraction * (high - low).astype(np.float32)).astype(integer)
        pivot = lax.clamp(low, start + lax.clamp(-stride, middle - start, stride), high - 1)
        is_above_pivot = keys > pivot
        weight, previous_key, next_key = lax.reduce(
            (
                jnp.where(is_above_pivot, integer(1) if weights is None else weights, 0),
                jnp.where(is_above_pivot, 0, keys),
                jnp.where(is_above_pivot, keys, max_key),
            ),
            (weight_type(0), integer(0), integer(max_key)),
            lambda a, b: (lax.add(a[0], b[0]), lax.max(a[1], b[1]), lax.min(a[2], b[2])),
            (0,),
        )
        weight = shards.sum(weight)
        previous_key, next_key = shards.max(previous_key), shards.min(next_key)
        is_within_budget = weight <= budget
        bracket = Bracket(
            lax.select(is_within_budget, lax.select(weight == budget, previous_key, low), next_key),
            lax.select(is_within_budget, previous_key, high),
            lax.select(is_within_budget, weight, weight_above),
            lax.select(is_within_budget, weight_from_low, weight),
            lax.select(stride > max_key // 8, integer(max_key), stride * 4 + guess_error),
        )
        return _pack_state((*bracket, budget, start), keys.dtype)

    return lax.while_loop(lambda state: state[0] < state[1], narrow_bracket, state)


def _pack_state(scalars: tuple[Array, ...], dtype: np.dtype) -> Int[Array, "7"]:
    """A `Bracket`, the budget and the start. Weights are stored as their bits."""

    def encode_scalar(scalar: Array) -> Array:
        if scalar.dtype.kind == "f":
            scalar = lax.bitcast_convert_type(scalar, f"int{8 * scalar.dtype.itemsize}")
        return scalar.astype(dtype)

    return stack_scalars([encode_scalar(scalar) for scalar in scalars])


def _unpack_state(state: Int[Array, "7"], weights: Float[Array, " n"] | None) -> list[Array]:
    scalars = list(jnp.unstack(state))
    if weights is not None:
        for index in _WEIGHT_INDICES:
            bits = scalars[index].astype(f"int{8 * weights.dtype.itemsize}")
            scalars[index] = lax.bitcast_convert_type(bits, weights.dtype)
    return scalars
