"""Factorizations of stacks of small matrices by elementwise operations, with no library call."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._execution.blocks import materialize_array

type Matrices = Float[Array, "*batch k k"]


def compute_cholesky(matrices: Matrices) -> Matrices:
    """The lower factor of the symmetric part, or NaN if that is not positive definite."""
    remainder, k = (matrices + matrices.mT) / 2, matrices.shape[-1]
    columns = []
    for j in range(k):
        column = jnp.where(
            np.arange(k) >= j, remainder[..., j] / jnp.sqrt(remainder[..., j, j, None]), 0
        )
        remainder -= column[..., :, None] * column[..., None, :]
        columns.append(column)
    # A pivot that is not positive has made every later column NaN.
    is_definite = columns[-1][..., -1, None, None] > 0
    return jnp.where(is_definite | ~np.tri(k, dtype=bool), jnp.stack(columns, axis=-1), jnp.nan)


def compute_lower_inverse(factors: Matrices) -> Matrices:
    """The inverse of the lower triangle, by forward substitution."""
    k = factors.shape[-1]
    remainder, rows = jnp.broadcast_to(jnp.eye(k, dtype=factors.dtype), factors.shape), []
    for j in range(k):
        rows.append(remainder[..., j, :] / factors[..., j, j, None])
        remainder -= factors[..., :, j, None] * rows[-1][..., None, :]
    return jnp.stack(rows, axis=-2)


def compute_eigenpairs(matrices: Matrices) -> tuple[Float[Array, "*batch k"], Matrices]:
    """The ascending eigenvalues and the eigenvectors of the symmetric part, by Jacobi rotations."""
    k = matrices.shape[-1]
    indices = np.arange(k, dtype=np.int32)

    def rotate_pairs(state: tuple[Array, Array], partners: Any) -> tuple[tuple[Array, Array], None]:
        matrix, vectors = state
        diagonal = matrix[..., indices, indices]
        coupling = (matrix[..., indices, partners] + matrix[..., partners, indices]) / 2
        gap = (diagonal[..., partners] - diagonal) / 2
        sign = jnp.where(gap == 0, jnp.sign(partners - indices), jnp.sign(gap)).astype(gap.dtype)
        is_rotated = (partners != indices) & (coupling != 0)
        tangent = jnp.where(is_rotated, coupling / (gap + sign * jnp.hypot(gap, coupling)), 0)
        cosine = 1 / jnp.sqrt(1 + tangent**2)
        cosine, sine = materialize_array((cosine[..., None, :], (tangent * cosine)[..., None, :]))

        def rotate_columns(columns: Array) -> Array:
            return columns * cosine - columns[..., partners] * sine

        return (rotate_columns(rotate_columns(matrix).mT), rotate_columns(vectors)), None

    # One rotation diagonalises a 2 x 2 matrix. Larger ones converge quadratically.
    sweep_count = 1 if k <= 2 else 5 if matrices.dtype == np.float32 else 7
    identity = jnp.broadcast_to(jnp.eye(k, dtype=matrices.dtype), matrices.shape)
    initial = (matrices + matrices.mT) / 2, identity
    (matrix, vectors), _ = lax.scan(
        rotate_pairs, initial, np.tile(_pair_indices(k), (sweep_count, 1))
    )

    values = matrix[..., indices, indices]
    other_values, own_values = values[..., :, None], values[..., None, :]
    ranks = (
        (other_values < own_values) | ((other_values == own_values) & (indices[:, None] < indices))
    ).sum(axis=-2)
    order = ranks[..., None] == indices
    values = jnp.where(order | jnp.isnan(other_values), other_values, 0).sum(axis=-2)
    return values, jnp.where(order[..., None, :, :], vectors[..., None], 0).sum(axis=-2)


def _pair_indices(k: int) -> np.ndarray:
    """Rounds of disjoint pairs that cover every pair once. An unpaired index is its own partner."""
    padded_order = k + k % 2
    rounds = np.arange(padded_order - 1)
    partners = (2 * rounds[:, None] - np.arange(padded_order)) % (padded_order - 1)
    partners[rounds, rounds], partners[:, -1] = padded_order - 1, rounds
    return np.where(partners < k, partners, np.arange(padded_order))[:, :k].astype(np.int32)
