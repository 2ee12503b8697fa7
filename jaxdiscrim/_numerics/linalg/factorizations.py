"""Matrix factorizations that are safe and fast under `vmap`. Their derivatives are products.

On a CPU, jaxlib dispatches a large batch to XLA's thread pool and blocks a thread until it ends.
When as many independent batches start as there are threads, no worker is free, and the program
deadlocks. LAPACK therefore gets batches too small to be dispatched. On a GPU, small matrices skip
the library, whose calls cost more than their arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from jaxdiscrim._execution.blocks import map_blocks
from jaxdiscrim._execution.platforms import is_gpu, trace_per_platform
from jaxdiscrim._numerics.linalg import small_matrices, stacked_matrices

Matrix = Float[Array, "k k"]
type Factorize = Callable[[Array], Any]

_CUBES_PER_CALL = 2**13  # The batch size times k^3. jaxlib starts to split at 200,000 operations.
MAX_UNROLLED_ORDER = 6
MAX_JACOBI_ORDER = 4
_MIN_STACKED_COUNT, _MAX_STACKED_ORDER, _STACKED_ENTRIES = 256, 16, 2**15


def choose_factorization(
    library: Factorize,
    elementwise: Factorize | None,
    max_order: int,
    shape: tuple[int, ...],
    stacked: Factorize | None = None,
) -> Factorize:
    """The fastest safe strategy for a stack of this shape. `max_order` limits `elementwise`."""
    count, k, _ = shape
    if is_gpu():
        return elementwise if elementwise and k <= max_order else library
    if stacked and count >= _MIN_STACKED_COUNT and k <= _MAX_STACKED_ORDER:
        return functools.partial(map_blocks, stacked, size=_STACKED_ENTRIES // k**2)
    size = max(_CUBES_PER_CALL // k**3, 1)
    return library if count <= size else functools.partial(map_blocks, library, size=size)


def _stack_batches(
    elementwise: Factorize | None = None, max_order: int = 0, stacked: Factorize | None = None
) -> Callable[[Factorize], Factorize]:
    """Decorate a function of stacked matrices, to gather all levels of `vmap` into one stack."""

    def decorate(library: Factorize) -> Factorize:
        def factorize(matrices: Array) -> Any:
            *batch, k, _ = matrices.shape
            stack = matrices.reshape(-1, k, k)
            strategy = choose_factorization(library, elementwise, max_order, stack.shape, stacked)
            if strategy is library:
                return library(matrices)
            return jax.tree.map(lambda leaf: leaf.reshape(*batch, *leaf.shape[1:]), strategy(stack))

        batched_factorize = jax.custom_batching.custom_vmap(trace_per_platform(factorize))

        @batched_factorize.def_vmap
        def _(axis_size: int, in_batched: Any, matrices: Array) -> tuple[Any, Any]:
            results = batched_factorize(matrices)
            return results, jax.tree.map(lambda _: True, results)

        return functools.wraps(library)(jax.jit(batched_factorize))

    return decorate


@jax.custom_jvp
@_stack_batches(
    small_matrices.compute_cholesky, MAX_UNROLLED_ORDER, stacked_matrices.compute_cholesky
)
def cholesky(matrix: Matrix) -> Matrix:
    """The lower factor of the symmetric part, or NaN if that is not positive definite."""
    return jnp.linalg.cholesky(matrix)


@jax.custom_jvp
@_stack_batches(small_matrices.compute_lower_inverse, MAX_UNROLLED_ORDER)
def invert_lower(factor: Matrix) -> Matrix:
    """The inverse of a lower triangular matrix."""
    identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    return lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)


@jax.custom_jvp
@_stack_batches()
def invert_matrix(
    matrix: Inexact[Array, "k k"],
) -> tuple[Inexact[Array, "k k"], Inexact[Array, ""]]:
    """The inverse, and the log determinant minus its primal value: zero, but with derivatives."""
    return jnp.linalg.inv(matrix), jnp.zeros(matrix.shape[:-2], matrix.dtype)


@jax.custom_jvp
@_stack_batches(small_matrices.compute_eigenpairs, MAX_JACOBI_ORDER)
def eigh(matrix: Matrix) -> tuple[Float[Array, " k"], Matrix]:
    """The ascending eigenvalues of the symmetric part, and the eigenvectors as columns.

    Under differentiation, the vectors of tied values do not rotate towards each other.
    """
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


@jax.custom_jvp
@_stack_batches(stacked=stacked_matrices.compute_eigenvalue_range)
def compute_eigenvalue_range(matrix: Matrix) -> Float[Array, " 2"]:
    """The minimum and maximum eigenvalues of the symmetric part."""
    return _take_extreme_eigenvalues(matrix)


def _take_extreme_eigenvalues(matrix: Array) -> Array:
    return eigh(matrix)[0][..., [0, matrix.shape[-1] - 1]]


compute_eigenvalue_range.defjvp(functools.partial(jax.jvp, _take_extreme_eigenvalues))


@cholesky.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = cholesky(*primals)
    inverse = invert_lower(factor)
    transformed_tangent = inverse @ _symmetrize_matrices(*tangents) @ inverse.T
    return factor, factor @ (jnp.tril(transformed_tangent) + jnp.tril(transformed_tangent, -1)) / 2


@invert_lower.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = invert_lower(*primals)
    return inverse, -inverse @ jnp.tril(*tangents) @ inverse


@invert_matrix.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    inverse, log_determinant = invert_matrix(*primals)
    transformed_tangent = inverse @ tangents[0]
    return (inverse, log_determinant), (-transformed_tangent @ inverse, transformed_tangent.trace())


@eigh.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    values, vectors = eigh(*primals)
    transformed_tangent = vectors.T @ _symmetrize_matrices(*tangents) @ vectors
    is_tied = find_tied_eigenvalues(values)
    rotation = jnp.where(
        is_tied, 0, transformed_tangent / jnp.where(is_tied, 1, values - values[:, None])
    )
    return (values, vectors), (transformed_tangent.diagonal(), vectors @ rotation)


def find_tied_eigenvalues(values: Float[Array, " k"]) -> Bool[Array, "k k"]:
    """Which pairs of eigenvalues are equal up to rounding error."""
    eps, magnitudes = jnp.finfo(values.dtype).eps, abs(values)
    return abs(values - values[:, None]) <= jnp.sqrt(eps) * magnitudes + 64 * eps * magnitudes.max()


def is_symmetric(matrices: Any, tolerance: float) -> Any:
    """Whether covariances, in NumPy or JAX, are symmetric to within this correlation."""
    deviations = abs(matrices.diagonal(0, -2, -1)) ** 0.5
    max_asymmetry = tolerance * deviations[..., :, None] * deviations[..., None, :]
    return (abs(matrices - matrices.mT) <= max_asymmetry).all(axis=(-2, -1))


def _symmetrize_matrices(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2
