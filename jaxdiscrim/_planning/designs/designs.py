"""Sampling designs, each as the `lam` of a `Study`: n times the covariance of an estimated mean.

Below, sigma_d is the diagonal part of sigma and sigma_e the rest. Leading axes broadcast.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._core.tracing import get_array_module
from jaxdiscrim._data.frames import find_names, order_by_name
from jaxdiscrim._data.typing import NumbersLike, TableLike
from jaxdiscrim._data.validation import read_floats, require_valid
from jaxdiscrim._execution.blocks import choose_block_size
from jaxdiscrim._execution.custom_jvp import attach_surrogate_derivatives
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._numerics.linalg.covariances import compute_whitener, keep_diagonal, read_covariance
from jaxdiscrim._numerics.linalg.factorizations import eigh
from jaxdiscrim._planning.designs.pooling import (
    RowPatterns,
    pool_means,
    read_estimator,
    read_flags,
    require_observed,
)
from jaxdiscrim._planning.study.grid import map_grid

Design = Float[Array, "*grid k k"]

_MAX_FEATURES_FOR_OVERLAP = 14


def brailovsky_design(sigma: NumbersLike, b: NumbersLike = 0.0) -> Design:
    """Brailovsky's family sigma_d + b sigma_e.

    The default is his design a), in which each feature is measured on n units of its own; b = 1
    is n complete rows. By his theorem, if `mu` lies along an axis, no b below 1 has a smaller
    first-order error than b = 1. `Study` rejects a b for which this is not a covariance.

    Args:
        sigma: The within-class covariance.
        b: The finite factor on the off-diagonal entries of `sigma`.

    Returns:
        The `lam` of a `Study`, of shape (*grid, k, k).
    """
    covariance, scale = read_covariance(sigma, "sigma"), read_floats(b, "b")
    require_valid(abs(scale) < np.inf, scale, "b", "finite")
    return _map_design(_compute_brailovsky, _Design(covariance, scale))


def overlap_design(sigma: NumbersLike, spread: NumbersLike, *, estimator: str = "gls") -> Design:
    """Brailovsky's design b): of `spread` n rows, each feature is observed in n.

    Features are missing independently, so each pair is observed jointly n / `spread` times.
    Column means give sigma_d + sigma_e / `spread`.

    Args:
        sigma: The covariance within a class.
        spread: The paper's lambda, at least 1.
        estimator: "gls" for generalised least squares, or "mean" for column means. The first sums
            over all patterns of missing entries, so it takes at most 14 features.

    Returns:
        The `lam` of a `Study`, of shape (*grid, k, k).
    """
    covariance, row_ratio = read_covariance(sigma, "sigma"), read_floats(spread, "spread")
    require_valid(
        (row_ratio >= 1) & (row_ratio < np.inf), row_ratio, "spread", "finite and at least 1"
    )
    is_gls, k = read_estimator(estimator), covariance.shape[-1]
    if is_gls and k > _MAX_FEATURES_FOR_OVERLAP:
        raise ValueError(
            f'overlap_design with estimator="gls" has a limit of {_MAX_FEATURES_FOR_OVERLAP} '
            f"features, got {k}; list the patterns that you will use in `pattern_design`."
        )
    return _map_design(
        _compute_overlap, _Design(covariance, row_ratio, is_gls), n_kinds=2**k if is_gls else 1
    )


def supplement_design(sigma: NumbersLike, gamma: NumbersLike, *, estimator: str = "gls") -> Design:
    """Brailovsky's design c): n complete rows, and `gamma` n more measurements of each feature.

    The extra measurements are each on a unit of their own.

        "gls":   (sigma^-1 + gamma sigma_d^-1)^-1, which is Barra's (7)
        "mean":  (sigma + gamma sigma_d) / (1 + gamma)^2

    Pooled means can be worse than no extra rows at all (see `paradox_threshold`). To first order,
    (7) never is.

    Args:
        sigma: The within-class covariance.
        gamma: The number of extra measurements of each feature per complete row, at least 0.
        estimator: "gls" for generalised least squares, or "mean" for column means.

    Returns:
        The `lam` of a `Study`, of shape (*grid, k, k).

    Example:
        >>> import jaxdiscrim as jd
        >>> sigma = [[1, 0.8], [0.8, 1]]
        >>> pooled = jd.supplement_design(sigma, 0.5, estimator="mean")
        >>> designs = [sigma, pooled, jd.supplement_design(sigma, 0.5)]
        >>> jd.exact_error(jd.Study([1.8, 0], sigma, designs, n0=20, n1=20)).round(6).tolist()
        [0.07035, 0.071078, 0.069543]
    """
    covariance, extra_ratio = read_covariance(sigma, "sigma"), _read_counts(gamma, "gamma")
    return _map_design(
        _compute_supplement, _Design(covariance, extra_ratio, read_estimator(estimator))
    )


def pattern_design(
    sigma: NumbersLike,
    observed: TableLike,
    counts: NumbersLike | None = None,
    *,
    estimator: str = "gls",
) -> Design:
    """Any pattern of missing entries, with n the total number of rows.

    Which entries are missing must not depend on their values.

    Args:
        sigma: The covariance within a class.
        observed: For each kind of row, which features it has: booleans of shape (kinds, k).
        counts: How many rows are of each kind, or what share, along the last axis. One by default.
        estimator: "gls" for generalised least squares, or "mean" for column means.

    Returns:
        The `lam` of a `Study`, of shape (*grid, k, k).

    Raises:
        ValueError: If some feature is never observed.
    """
    ordered_observed = order_by_name(observed, find_names(sigma), "observed")
    covariance = read_covariance(sigma, "sigma")
    patterns = read_flags(ordered_observed, "observed", (None, covariance.shape[-1]))
    counts = np.ones(len(patterns), covariance.dtype) if counts is None else counts
    row_counts = _read_counts(counts, "counts")
    if row_counts.shape[-1:] != patterns.shape[:1]:
        raise ValueError(
            f"counts must hold one number for each of {len(patterns)} kinds of row, got shape "
            f"{row_counts.shape}."
        )
    require_observed(get_array_module(row_counts, patterns).matmul(row_counts, patterns))
    design = _Design(covariance, row_counts, read_estimator(estimator), patterns)
    return _map_design(_compute_pattern, design, n_kinds=len(patterns))


class _Design(Pytree):
    """One design. `amount` is b, `spread` or `gamma`, or with `observed` the counts."""

    sigma: Float[Array, "k k"]
    amount: Float[Array, "..."]
    is_gls: bool = static(default=False)
    observed: Any = None

    def covariance(self, observed: Any, counts: Array, independent: Any = False) -> Array:
        independent = jnp.broadcast_to(independent, len(counts))
        zero_values = jnp.zeros(observed.shape, counts.dtype)
        rows = RowPatterns(observed, independent, counts[:, None], zero_values)
        return pool_means(rows, self.sigma, self.is_gls)[1][0]


@with_working_dtype
def _map_design(function: Callable[[_Design], Array], design: _Design, n_kinds: int = 2) -> Design:
    ranks = (2, 0) if design.observed is None else (2, 1, 2)
    return map_grid(
        function, design, ranks, choose_block_size(n_kinds * design.sigma.shape[-1] ** 2)
    )


def _compute_brailovsky(design: _Design) -> Array:
    diagonal = keep_diagonal(design.sigma)
    return diagonal + design.amount * (design.sigma - diagonal)


def _compute_overlap(design: _Design) -> Array:
    spread = design.amount
    if not design.is_gls:
        return mask_failed_result(
            _compute_brailovsky(design.copy_with(amount=1 / spread)), spread >= 1
        )
    observed = np.array(list(itertools.product((True, False), repeat=len(design.sigma))))
    probabilities = jnp.where(observed, 1 / spread, 1 - 1 / spread).prod(axis=1)
    return design.covariance(observed, spread * probabilities)


def _compute_supplement(design: _Design) -> Array:
    """One eigendecomposition of the correlations serves every gamma, but has no derivative."""
    if not design.is_gls:
        return _pool_supplement(design)
    sigma, gamma = jax.lax.stop_gradient((design.sigma, design.amount))
    deviations = jnp.sqrt(sigma.diagonal())
    spectrum, axes = eigh(sigma / jnp.outer(deviations, deviations))
    factor = deviations[:, None] * axes
    lam = factor * (spectrum / (1 + gamma * spectrum)) @ factor.T
    is_valid = compute_whitener(sigma)[1] & (gamma >= 0) & (gamma < np.inf)
    value = mask_failed_result((lam + lam.T) / 2, is_valid)
    return attach_surrogate_derivatives(_pool_supplement, value, design)


def _pool_supplement(design: _Design) -> Array:
    observed, is_extra = np.ones((2, len(design.sigma)), bool), np.array([False, True])
    return design.covariance(observed, jnp.where(is_extra, design.amount, 1), is_extra)


def _compute_pattern(design: _Design) -> Array:
    return design.covariance(design.observed, design.amount / design.amount.sum())


def _read_counts(value: Any, name: str) -> Array:
    counts = read_floats(value, name)
    require_valid((counts >= 0) & (counts < np.inf), counts, name, "finite and not negative")
    return counts
