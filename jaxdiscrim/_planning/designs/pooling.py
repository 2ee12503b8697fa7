"""Linear estimates of a mean from rows with missing entries, and their covariances.

Each estimator gives row r a weight matrix W_r that is zero outside its observed entries, and
estimates the mean by J^-1 sum W_r x_r, with J = sum W_r. For column means W_r is the identity on
those entries. For generalised least squares it is the inverse of their covariance.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._data.validation import read_choice
from jaxdiscrim._execution.blocks import choose_block_rows, sum_blocks
from jaxdiscrim._numerics.kernels.segment_sums import GroupedRows, Sums, sum_groups
from jaxdiscrim._numerics.linalg.covariances import (
    compute_whitener,
    invert_covariance,
    keep_diagonal,
)


class RowPatterns(Pytree):
    """Rows, or kinds of row, and how many of each every class has.

    Attributes:
        observed: Which entries are observed.
        independent: Whether each entry of the row comes from a unit of its own.
        values: The entries, with zero for missing ones.
    """

    observed: Bool[Array, "m k"]
    independent: Bool[Array, " m"]
    counts: Float[Array, "m c"]
    values: Float[Array, "m k"]

    @classmethod
    def from_rows(
        cls, observed: Array, independent: Array, codes: Array, values: Array, n_classes: int
    ) -> Self:
        """The rows; or if that is fewer, one for each class and pattern, with its mean values."""
        (n, k), dtype = values.shape, values.dtype
        if n <= (n_cells := n_classes << (k + 1)):
            return cls(observed, independent, jax.nn.one_hot(codes, n_classes, dtype=dtype), values)
        cells = sum((observed[:, j] * 2**j for j in range(k)), (2 * codes + independent) << k)

        def sum_block(block: tuple[Array, Array], is_counted: Array) -> Sums:
            return sum_groups(GroupedRows(*block, is_counted.astype(dtype)), n_cells)

        sizes, sums = sum_blocks(sum_block, (values, cells), max(choose_block_rows(4 * k), n_cells))
        cell_indices = np.arange(n_cells)[:, None]
        bits: Any = (cell_indices >> np.arange(k + 1)) % 2 == 1
        counts = sizes[:, None] * (cell_indices >> (k + 1) == np.arange(n_classes))
        return cls(bits[:, :k], bits[:, k], counts, sums / jnp.maximum(sizes, 1)[:, None])


def pool_means(
    rows: RowPatterns, sigma: Float[Array, "k k"], is_gls: bool
) -> tuple[Float[Array, "c k"], Float[Array, "c k k"]]:
    """The estimated mean of each class and its covariance, or NaN for an unobserved feature."""

    def sum_block(block: RowPatterns, is_counted: Array) -> tuple[Array, Array, Array]:
        kinds = block.observed, block.independent
        covariances = jax.vmap(_compute_row_covariance, (None, 0, 0))(sigma, *kinds)
        if is_gls:
            weights = term_covariances = jax.vmap(compute_row_precision, (None, 0, 0))(
                sigma, *kinds
            )
        else:
            weights, term_covariances = (
                jax.vmap(jnp.diag)(block.observed.astype(sigma.dtype)),
                covariances,
            )
        terms = weights, term_covariances, jnp.einsum("rij,rj->ri", weights, block.values)
        return jax.tree.map(lambda term: jnp.tensordot(block.counts.T * is_counted, term, 1), terms)

    information, total_covariance, weighted_sums = sum_blocks(
        sum_block, rows, choose_block_rows(4 * sigma.size)
    )
    inverse = jax.vmap(invert_covariance)(information)
    covariances = inverse if is_gls else inverse @ total_covariance @ inverse
    estimates = jnp.einsum("cij,cj->ci", inverse, weighted_sums), (covariances + covariances.mT) / 2
    return mask_failed_result(estimates, compute_whitener(sigma)[1] & (rows.counts >= 0).all())


def compute_row_precision(
    sigma: Float[Array, "k k"], observed: Bool[Array, " k"], independent: Bool[Array, ""]
) -> Float[Array, "k k"]:
    """The inverse covariance of a row's observed entries, padded with zeros."""
    padding = jnp.diag((~observed).astype(sigma.dtype))
    return (
        invert_covariance(_compute_row_covariance(sigma, observed, independent) + padding) - padding
    )


def read_estimator(estimator: Any) -> bool:
    """Whether it is generalised least squares."""
    return read_choice(estimator, "estimator", ("gls", "mean")) == "gls"


def read_flags(flags: Any, name: str, shape: tuple[int | None, ...]) -> Any:
    """An array of booleans, or of zeros and ones. None in `shape` allows any positive length."""
    array = get_array_module(flags).asarray(flags)
    has_expected_shape = array.ndim == len(shape) and all(
        length > 0 and expected in (None, length)
        for length, expected in zip(array.shape, shape, strict=True)
    )
    if not has_expected_shape or (is_concrete(array) and not np.isin(array, (0, 1)).all()):
        expected = str(shape).replace("None", "any")
        raise ValueError(f"{name} must hold booleans in shape {expected}, got {flags!r}.")
    return array.astype(bool)


def require_observed(observation_counts: Any, columns: Any = None, location: str = "") -> None:
    """Raise if some feature, along the last axis, is never observed."""
    if is_concrete(observation_counts) and not np.all(observation_counts > 0):
        feature = np.argwhere(np.asarray(observation_counts) <= 0)[0, -1].item()
        raise ValueError(
            f"Feature {columns[feature] if columns else feature!r} is never observed{location}, so "
            "its mean cannot be estimated; observe it at least once, or drop it."
        )


def _compute_row_covariance(sigma: Array, observed: Array, independent: Array) -> Array:
    return jnp.where(independent, keep_diagonal(sigma), sigma) * jnp.outer(observed, observed)
