"""Conditioning normal vectors on their observed entries.

A row with m missing entries needs the inverse of only an m x m block of the precision matrix. Rows
are taken a block at a time, so nothing is stored per pattern of missing entries.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._execution.blocks import choose_block_size
from jaxdiscrim._numerics.linalg.factorizations import cholesky, eigh, invert_lower

_WIDTH_RATIO = 3
_MIN_BLOCK_ROWS = 4


class MissingBlocks(Pytree):
    """The conditional distribution of each row's missing entries, padded to m entries.

    Attributes:
        is_missing: The mask of missing entries.
        indices: The columns of the missing entries.
        covariances: Their conditional covariance. It is zero for the padding.
        log_determinants: The log determinant of that, without the padding.
    """

    is_missing: Bool[Array, "n p"]
    indices: Int[Array, "m n"]
    covariances: Float[Array, "m m n"]
    log_determinants: Float[Array, " n"]

    @classmethod
    def from_precisions(
        cls,
        precisions: Float[Array, "g p p"],
        groups: Int[Array, "#n"],
        is_missing: Bool[Array, "n p"],
        width: int,
    ) -> Self:
        """Invert each row's block of `precisions[groups]`. No row may lack more than `width`."""
        p, ranks = is_missing.shape[1], np.arange(width, dtype=np.int32)
        counts = jnp.cumsum(is_missing.T, axis=0, dtype=jnp.int32)
        indices = (counts[:, None] <= ranks[:, None]).sum(axis=0, dtype=jnp.int32)
        is_real = (indices < p)[:, None] & (indices < p)
        indices = jnp.minimum(indices, p - 1)
        entries = precisions.ravel()[(groups * p + indices[:, None]) * p + indices]
        identity = jnp.eye(width, dtype=precisions.dtype)[..., None]
        swept, pivots = lax.scan(_sweep_pivot, jnp.where(is_real, entries, identity), ranks)
        return cls(is_missing, indices, jnp.where(is_real, -swept, 0), -jnp.log(pivots).sum(axis=0))

    def impute(self, offsets: Float[Array, "n p"], products: Float[Array, "n p"]) -> Array:
        """Put the conditional means into offsets from the mean, whose missing entries are zero.

        Args:
            offsets: The offsets.
            products: Each of them times its precision matrix.
        """
        means = -(self.covariances * jnp.take_along_axis(products.T, self.indices, 0)).sum(axis=1)
        ranks = jnp.maximum(jnp.cumsum(self.is_missing, axis=1, dtype=jnp.int32) - 1, 0)
        return jnp.where(self.is_missing, jnp.take_along_axis(means.T, ranks, 1), offsets)

    def sum_covariances(
        self, groups: Int[Array, "#n"], weights: Float[Array, " n"], group_count: int
    ) -> Float[Array, "g p p"]:
        """The weighted sum of the conditional covariances in each group."""
        p = self.is_missing.shape[1]
        flat_indices = (groups * p + self.indices[:, None]) * p + self.indices
        sums = jnp.zeros(group_count * p * p, weights.dtype)
        return sums.at[flat_indices].add(self.covariances * weights).reshape(-1, p, p)


def dispatch_by_missing_count(
    function: Callable[[int], Any], is_missing: Bool[Array, "n p"]
) -> Any:
    """`function(width)`, for the least of a few static widths that covers every row."""
    p = is_missing.shape[1]
    widths = [_WIDTH_RATIO**k for k in range(1, p.bit_length()) if 1.5 * _WIDTH_RATIO**k <= p]
    largest_count = is_missing.sum(axis=1, dtype=jnp.int32).max()
    index = (largest_count > np.array(widths, np.int32)).sum(dtype=jnp.int32)
    return lax.switch(index, [functools.partial(function, width) for width in (*widths, p)])


def choose_conditioning_rows(n_features: int, n_classes: int) -> int:
    """The rows per block, such that a block of rows with no observed entry still fits."""
    entries_per_row = n_features * (n_features + 2 * n_classes)
    return max(choose_block_size(entries_per_row, 2**18), _MIN_BLOCK_ROWS)


def get_min_eigenvalue(dtype: np.dtype) -> float:
    """The floor on the eigenvalues of a standardised covariance."""
    return float(np.finfo(dtype).eps) ** 0.55


def whiten_covariances(covariances: Float[Array, "g p p"]) -> Float[Array, "g p p"]:
    """Lower triangular W with `W.T @ W` the inverse of each standardised covariance.

    If one is singular, all get the same small ridge, so that a shared null direction adds the same
    term to every log density.
    """
    smallest = jax.vmap(eigh)(lax.stop_gradient(covariances))[0].min()
    ridge = jnp.maximum(get_min_eigenvalue(covariances.dtype) - smallest, 0)
    regularized = covariances + ridge * jnp.eye(covariances.shape[-1], dtype=covariances.dtype)
    return jax.vmap(lambda matrix: invert_lower(cholesky(matrix)))(regularized)


def _sweep_pivot(matrices: Float[Array, "m m n"], index: Any) -> tuple[Array, Array]:
    """One step of the symmetric sweep operator. All m steps give minus the inverse."""
    row, is_pivot = matrices[index], (jnp.arange(len(matrices)) == index)[:, None]
    pivot = row[index]
    factors = jnp.where(is_pivot, -1, row)
    remainder = jnp.where(is_pivot | is_pivot[:, None], 0, matrices)
    return remainder - factors[:, None] * (factors / pivot), pivot
