"""Distances by direct differences. Rows come as `columns`, shape (p, n), which vectorises best."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._numerics.kernels.reductions import sum_fused

UNROLLED_COLUMNS = 32


def compute_squared_distances(
    columns: Float[Array, "p n"], centers: Float[Array, "k p"]
) -> Float[Array, "k n"]:
    """From every centre to every row, accurate wherever the rows lie."""
    if _is_reduction_faster(len(columns)):
        return lax.square(columns.T - centers[:, None]).sum(axis=2)

    def add_column(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        column, coordinates = pair
        return total + lax.square(column - coordinates[:, None]), None

    zeros = jnp.zeros((len(centers), columns.shape[1]), columns.dtype)
    return lax.scan(add_column, zeros, (columns, centers.T), unroll=UNROLLED_COLUMNS)[0]


def compute_squared_mahalanobis(
    columns: Float[Array, "p n"], centers: Float[Array, "k p"], factors: Float[Array, "k p p"]
) -> Float[Array, "k n"]:
    """`|factors_j @ (x - centers_j)|^2` for every centre j."""
    whitened = factors @ (columns - centers[:, :, None])
    return sum_squares(jnp.moveaxis(whitened, 1, 0))


def sum_squares(values: Float[Array, "p *rest"]) -> Float[Array, "*rest"]:
    """Over the first axis."""
    if _is_reduction_faster(len(values)):
        return lax.square(values).sum(axis=0)
    zeros = jnp.zeros(values.shape[1:], values.dtype)
    return lax.scan(
        lambda total, row: (total + lax.square(row), None), zeros, values, unroll=UNROLLED_COLUMNS
    )[0]


def compute_squared_norms(x: Float[Array, "*rows p"]) -> Float[Array, "*rows"]:
    """The squared length of each row."""
    return sum_fused(lax.square(x))


def compute_assigned_costs(
    x: Float[Array, "n p"], centers: Float[Array, "k p"], labels: Int[Array, " n"]
) -> Float[Array, " n"]:
    """The squared distance from each row to the centre that its label indexes."""
    assigned = centers.at[labels].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return compute_squared_norms(x - assigned)


def _is_reduction_faster(column_count: int) -> bool:
    """An unrolled sum fuses with its consumer. XLA's reduction is 100 times slower on a CPU."""
    return is_gpu() and column_count > UNROLLED_COLUMNS
