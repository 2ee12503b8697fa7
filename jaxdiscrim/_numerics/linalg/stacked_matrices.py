"""Algorithms for large stacks of small matrices on a CPU, with one matrix in each vector lane.

A LAPACK call costs more than the arithmetic of such a matrix. Here the stack is the last axis,
and the loops over columns stay rolled, so that the program does not grow with the order.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._execution.blocks import materialize_array


def compute_cholesky(matrices: Float[Array, "b k k"]) -> Float[Array, "b k k"]:
    """The lower factor of the symmetric part, or NaN if that is not positive definite."""
    k = matrices.shape[-1]
    indices = jnp.arange(k, dtype=np.int32)

    def eliminate_column(remainder: Array, j: Array) -> tuple[Array, Array]:
        row = remainder[j]
        scale = jnp.sqrt(row[j]) / row[j]  # A division by a root would become a scalar `rsqrt`.
        column = materialize_array(jnp.where(indices[:, None] >= j, row * scale, 0))
        return remainder - column[:, None] * column, column

    _, columns = lax.scan(eliminate_column, _move_stack_last(matrices), indices)
    # A pivot that is not positive has made every later column NaN.
    return jnp.where((columns[-1, -1] > 0) | ~np.tri(k, dtype=bool).T[..., None], columns, np.nan).T


def compute_eigenvalue_range(matrices: Float[Array, "b k k"]) -> Float[Array, "b 2"]:
    """The extreme eigenvalues of the symmetric part, by bisection on the tridiagonal form."""
    scale = jnp.maximum(abs(matrices).max(axis=(1, 2)), jnp.finfo(matrices.dtype).tiny)
    diagonal, squared_couplings = _tridiagonalize(_move_stack_last(matrices) / scale)
    # The maximum is minus the minimum of the negated matrix.
    signs = np.array([[1], [-1]], matrices.dtype)
    diagonal = diagonal[:, None] * signs
    radius = jnp.sqrt(_sum_rows(diagonal**2) + 2 * _sum_rows(squared_couplings))

    def bisect_interval(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, step = state
        shift = lower + step
        pivot = diagonal[0] - shift
        is_definite = pivot > 0
        for j in range(1, len(diagonal)):
            pivot = diagonal[j] - shift - squared_couplings[j - 1] / pivot
            is_definite &= pivot > 0
        return jnp.where(is_definite, shift, lower), step / 2

    step_count = jnp.finfo(matrices.dtype).nmant + 2
    minima, _ = lax.fori_loop(0, step_count, bisect_interval, (-radius, radius))
    return (minima * signs * scale).T


def _tridiagonalize(matrices: Float[Array, "k k b"]) -> tuple[Array, Array]:
    """The diagonal and squared subdiagonal after Householder reflections, for entries up to 1."""
    indices = jnp.arange(len(matrices), dtype=np.int32)

    def reflect_column(matrices: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        column = jnp.where(indices[:, None] > j, matrices[j], 0)
        squared_norm, head = _sum_rows(column**2), column[j + 1]
        norm = jnp.where(head < 0, -1, 1) * jnp.sqrt(squared_norm)
        vector = materialize_array(column + jnp.where(indices[:, None] == j + 1, norm, 0))
        # A negligible column is left as it is, since its squares may have underflowed.
        is_reflected = squared_norm > float(jnp.finfo(column.dtype).eps) ** 4
        scale = materialize_array(jnp.where(is_reflected, 1 / (squared_norm + head * norm), 0))
        image = materialize_array(_sum_rows(matrices * vector[:, None]) * scale)
        image = materialize_array(image - _sum_rows(image * vector) * scale / 2 * vector)
        reflected = matrices - vector[:, None] * image - image[:, None] * vector
        return reflected, (matrices[j, j], squared_norm)

    return lax.scan(reflect_column, matrices, indices)[1]


def _move_stack_last(matrices: Float[Array, "b k k"]) -> Float[Array, "k k b"]:
    return jnp.moveaxis((matrices + matrices.mT) / 2, 0, -1)


def _sum_rows(array: Array) -> Array:
    """The sum over the short first axis, unrolled so that it fuses and vectorises."""
    return sum((array[i] for i in range(1, len(array))), array[0])
