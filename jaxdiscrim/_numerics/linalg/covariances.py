"""Reading, checking and factoring covariance matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.formatting import find_first_index
from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._data.frames import Names, order_by_name
from jaxdiscrim._data.validation import read_floats, require_valid
from jaxdiscrim._numerics.linalg.factorizations import cholesky, invert_lower, is_symmetric

VALIDATION_TOLERANCE = 1e-6  # The allowed error of float32 input in symmetry or a sum of 1.
_DESIGN_ASYMMETRY = 1e-5  # As a correlation. A design is computed, and so rounded more than once.
_ENTRIES_PER_CHECK = 2**18


def read_covariance(
    value: Any,
    name: str,
    n_features: int | None = None,
    *,
    columns: Names | None = None,
    may_be_singular: bool = False,
) -> Float[Array, "... k k"]:
    """A checked stack of covariance matrices. A number is a matrix if there is one feature.

    A data frame is reordered by `columns`, or by default by its own columns.
    """
    matrices = read_floats(order_by_name(value, columns, name, is_square=True), name)
    if matrices.ndim == 0 and n_features in (None, 1):
        matrices = matrices.reshape(1, 1)
    k = n_features or matrices.shape[-1]
    if matrices.shape[-2:] != (k, k) or matrices.size == 0:
        raise ValueError(
            f"{name} must have shape (..., {k}, {k}), with a row and a column for each feature, "
            f"got {matrices.shape}."
        )
    if not is_concrete(matrices):
        return matrices
    values = np.asarray(matrices)
    _require_covariances(values, name, may_be_singular)
    # Rounding can leave a singular float32 matrix indefinite at float64 tolerance.
    if (
        may_be_singular
        and values.itemsize < 8
        and find_covariance_fault(values.astype(float), True)
    ):
        return _add_jitter(values)
    return matrices


def compute_whitener(sigma: Float[Array, "k k"]) -> tuple[Float[Array, "k k"], Bool[Array, ""]]:
    """The inverse of the Cholesky factor of `sigma`, and whether `sigma` is a covariance."""
    factor = cholesky(sigma)
    is_definite = (
        factor.diagonal() ** 2 > _get_singularity_tolerance(sigma) * sigma.diagonal()
    ).all()
    return invert_lower(factor), is_definite & is_symmetric(sigma, VALIDATION_TOLERANCE)


def invert_covariance(sigma: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """The inverse, or NaN if `sigma` is not positive definite."""
    inverse = invert_lower(cholesky(sigma))
    return inverse.T @ inverse


def factor_covariance(lam: Float[Array, "k k"]) -> tuple[Float[Array, "k k"], Bool[Array, ""]]:
    """A factor of a possibly singular covariance, and whether `lam` is one.

    Unlike a factor from eigenvectors, it is smooth where eigenvalues coincide.
    """
    factor = cholesky(_add_jitter(lam))
    return factor, jnp.isfinite(factor).all() & is_symmetric(lam, _DESIGN_ASYMMETRY)


def keep_diagonal(matrices: Any) -> Any:
    """The matrices with every entry off the diagonal set to zero."""
    return matrices * np.eye(matrices.shape[-1], dtype=matrices.dtype)


def _require_covariances(matrices: np.ndarray, name: str, may_be_singular: bool) -> None:
    require_valid(np.isfinite(matrices), matrices, name, "finite")
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    batch_size = max(_ENTRIES_PER_CHECK // stack[0].size, 1)
    for start in range(0, len(stack), batch_size):
        if find_covariance_fault(stack[start : start + batch_size], may_be_singular) is None:
            continue
        faults = (
            (i, find_covariance_fault(stack[i], may_be_singular)) for i in range(start, len(stack))
        )
        first_index, fault = next(pair for pair in faults if pair[1])
        _, index_text = find_first_index(
            (np.arange(len(stack)) == first_index).reshape(matrices.shape[:-2])
        )
        raise ValueError(
            f"{name} is not {fault}{index_text}, so it is not a valid covariance; check its "
            f"entries, and drop linearly dependent features:\n{stack[first_index]}"
        )


def find_covariance_fault(matrices: np.ndarray, may_be_singular: bool) -> str | None:
    matrices = matrices.astype(np.promote_types(matrices.dtype, np.float32), copy=False)
    if not is_symmetric(
        matrices, _DESIGN_ASYMMETRY if may_be_singular else VALIDATION_TOLERANCE
    ).all():
        return "symmetric"
    try:
        if may_be_singular:
            np.linalg.cholesky(_add_jitter(matrices))
        else:
            np.linalg.cholesky(
                matrices - _get_singularity_tolerance(matrices) * keep_diagonal(matrices)
            )
    except np.linalg.LinAlgError:
        return "positive semidefinite" if may_be_singular else "positive definite"
    return None


def _get_singularity_tolerance(matrices: Any) -> float:
    """The fraction of a feature's variance below which its unexplained part is rounding error."""
    return max(16 * float(jnp.finfo(matrices.dtype).eps), 1e-13)


def _add_jitter(matrices: Any) -> Any:
    """The matrices with just enough added to the diagonal that a singular one can be factored."""
    limits = jnp.finfo(matrices.dtype)
    identity = get_array_module(matrices).eye(matrices.shape[-1], dtype=matrices.dtype)
    return matrices + identity * (float(limits.eps) ** (2 / 3) * abs(matrices) + limits.tiny)
