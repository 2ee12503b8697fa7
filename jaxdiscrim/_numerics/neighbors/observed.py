"""Distances over the observed columns of rows that hold NaN."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdiscrim._execution.blocks import choose_block_rows, map_blocks
from jaxdiscrim._numerics.kernels.argmin import find_first_minimum
from jaxdiscrim._numerics.neighbors.distances import UNROLLED_COLUMNS


def weigh_observed_cells(x: Float[Array, "n p"]) -> Float[Array, "n p"]:
    """For an observed cell, p over the number of observed cells in its row; else zero."""
    is_observed = (~jnp.isnan(x)).astype(x.dtype)
    return is_observed * (x.shape[1] / jnp.maximum(is_observed.sum(axis=1, keepdims=True), 1))


def compute_observed_distances(
    x: Float[Array, "n p"], centers: Float[Array, "k p"]
) -> Float[Array, "k n"]:
    """p times the mean squared difference over the observed cells; NaN if a row has none."""

    def add_column(sums: tuple[Array, Array], pair: tuple[Array, Array]) -> tuple[tuple, None]:
        column, coordinates = pair
        is_observed = ~jnp.isnan(column)
        differences = jnp.where(is_observed, column - coordinates[:, None], 0)
        return (sums[0] + lax.square(differences), sums[1] + is_observed), None

    zeros = jnp.zeros((len(centers), len(x)), x.dtype)
    (totals, counts), _ = lax.scan(
        add_column, (zeros, zeros[0]), (x.T, centers.T), unroll=UNROLLED_COLUMNS
    )
    return totals * (x.shape[1] / counts)


def find_nearest_observed(
    x: Float[Array, "n p"], centers: Float[Array, "k p"]
) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
    """The least of `compute_observed_distances` at each row, and the index of its centre."""
    return map_blocks(
        lambda block: find_first_minimum(compute_observed_distances(block, centers)),
        lax.stop_gradient(x),
        choose_block_rows(len(centers) + x.shape[1]),
    )
