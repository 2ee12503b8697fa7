"""Inverting a covariance that may be singular, whatever the units of its columns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._numerics.linalg.factorizations import cholesky, eigh, invert_lower

_TRUSTED_MARGIN = 8  # The multiple of rounding error at which a variance is accurate to about 1%.


class Whitening(Pytree):
    """A change of coordinates, `x @ matrix`, to unit covariance.

    Attributes:
        matrix: `matrix @ matrix.T` inverts the covariance. A direction with zero variance
            has a column of zeros.
        kept: Which columns of `matrix` are not zero.
        weak: A combination of the directions whose variance is too small to be accurate, or zero.
        weak_noise: The maximum variance from rounding along `weak`, if the true variance is zero.
    """

    matrix: Float[Array, "p p"]
    kept: Bool[Array, " p"]
    weak: Float[Array, " p"]
    weak_noise: Float[Array, ""]


def has_variation(variances: Any, location: Float[Array, " p"]) -> Bool[Array, " p"]:
    """Whether columns near `location` vary by more than their rounding."""
    return variances > _estimate_rounding(location, variances.dtype) ** 2


def _estimate_rounding(location: Any, dtype: np.dtype) -> Any:
    # Float64 has enough precision to allow for a few rounded operations in a computed column.
    return (256 if dtype == np.float64 else 2) * np.finfo(dtype).eps * location


def get_variance_tolerance(dtype: np.dtype) -> float:
    """The fraction of a variance that rounding in its sums can account for."""
    return (256 if dtype == np.float64 else 16) * float(np.finfo(dtype).eps)


@jax.jit
def compute_whitening(
    covariance: Float[Array, "p p"],
    location: Float[Array, " p"],
    offsets: Float[Array, "c p"] | None = None,
) -> Whitening:
    """The whitening of a covariance, differentiable to any order while its rank stays the same.

    Args:
        covariance: A positive semidefinite matrix.
        location: How far from zero each column lies, which sets the size of its rounding.
        offsets: For a covariance within classes, a factor of the one between them. A direction
            that varies only between the classes is then given a tiny variance, not dropped.
    """
    basis, missing_variances, *other_fields = _compute_preconditioner(
        *lax.stop_gradient((covariance, location, offsets))
    )
    # Eigenvectors have no derivatives at repeated eigenvalues, so they only precondition.
    factor = cholesky(basis.T @ covariance @ basis + jnp.diag(missing_variances))
    return Whitening(basis @ invert_lower(factor).T, *other_fields)


def _compute_preconditioner(
    covariance: Array, location: Array, offsets: Array | None
) -> tuple[Array, ...]:
    """An approximate whitening basis, 1 minus the variance of each column, and the other fields."""
    eps = np.finfo(covariance.dtype).eps
    variances = covariance.diagonal()
    is_varying = has_variation(variances, location)
    if offsets is not None:
        variances = jnp.where(is_varying, variances, (offsets**2).sum(axis=0))
    scales = jnp.where(has_variation(variances, location), lax.rsqrt(variances), 0)
    values, vectors = eigh(covariance * jnp.outer(scales * is_varying, scales * is_varying))
    directions = scales[:, None] * vectors
    noise = get_variance_tolerance(values.dtype) * jnp.maximum(values[-1], 1)
    noise += ((eps * location[:, None] * directions) ** 2).sum(axis=0)
    is_null = values <= noise
    is_separating, floor = jnp.zeros_like(is_null), noise
    if offsets is not None:
        between = ((offsets @ directions) ** 2).sum(axis=0)
        is_separating = is_null & (between > noise)
        # With a smaller floor, rounding in the large scores would dominate the other directions.
        floor = jnp.maximum(noise, eps**0.5 * (between * is_separating).sum())
    is_kept = ~is_null | is_separating
    basis = jnp.where(is_kept, directions * lax.rsqrt(jnp.where(is_null, floor, values)), 0)

    is_weak = values <= _TRUSTED_MARGIN * get_variance_tolerance(values.dtype) * jnp.maximum(
        values[-1], 1
    )
    mixture = is_weak * np.cos(np.arange(len(values)), dtype=values.dtype).clip(0.3)
    weak = is_varying * (directions @ mixture)
    # The rounding of the rows, and leakage from high-variance directions by eigenvector error.
    extent = abs(weak) @ (abs(location) + 4 * jnp.sqrt(abs(covariance.diagonal())))
    leakage_variance = (
        (8 * eps * values[-1]) ** 2 * (mixture @ mixture) * jnp.where(is_weak, 0, 1 / values).sum()
    )
    return (
        basis,
        is_null.astype(values.dtype),
        is_kept,
        weak,
        _estimate_rounding(extent, values.dtype) ** 2 + leakage_variance,
    )


@jax.jit
def find_independent_columns(
    covariance: Float[Array, "p p"], location: Float[Array, " p"]
) -> Bool[Array, " p"]:
    """Whether each column varies, beyond what the columns before it explain."""
    covariance, location = jax.lax.stop_gradient((covariance, location))
    p, eps = len(location), np.finfo(covariance.dtype).eps
    is_varying = has_variation(covariance.diagonal(), location)
    scales = is_varying * jax.lax.rsqrt(jnp.where(is_varying, covariance.diagonal(), 1))
    # The ridge exceeds rounding error, and is about the residual variance of a redundant column.
    ridge = 4 * eps * (p + 4)
    factor = cholesky(
        covariance * jnp.outer(scales, scales) + ridge * jnp.eye(p, dtype=scales.dtype)
    )
    return factor.diagonal() ** 2 > min(ridge * (30 if eps > 1e-10 else 1e4), 0.02)
