"""From the covariance of each class to the regularised quadratic rule."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import choose_block_rows, map_blocks
from jaxdiscrim._numerics.linalg.factorizations import cholesky, invert_lower
from jaxdiscrim._numerics.neighbors.distances import compute_squared_mahalanobis
from jaxdiscrim._numerics.regions.cells.moments import compute_safe_sqrt
from jaxdiscrim._procedures.covariance.consistency import tabulate_chi_squared
from jaxdiscrim._procedures.discriminant.lda_fit import LDAFit
from jaxdiscrim._procedures.discriminant.qda_fit import QDAFit
from jaxdiscrim._procedures.discriminant.qda_moments import ClassCovariances
from jaxdiscrim._procedures.discriminant.qda_pooling import (
    choose_pooling,
    count_class_degrees,
    find_singular_classes,
    has_few_rows,
)
from jaxdiscrim._rules.rules import ABSENT_CLASS_SCORE, QuadraticRule


def correct_bias(params: ClassCovariances, size: Any) -> Float[Array, "c p p"]:
    """The covariances with divisors n_j - 1. `size` is n, or None for a population."""
    if size is None:
        return params.covariances
    degrees = count_class_degrees(size * params.shares)
    correction = size * params.shares / jnp.where(degrees > 0, degrees, 1)
    return params.covariances * correction[:, None, None]


def build_quadratic_fit(
    linear: LDAFit, covariances: Float[Array, "c p p"], size: Any, pooling: Any, is_automatic: Any
) -> QDAFit:
    """Regularise and factor the covariances, in the coordinates that whiten the pooled one.

    That removes the units of the columns, and the directions in which no class varies.

    Args:
        linear: The LDA fit with the same means, whose priors and shrinkage apply here too.
        covariances: The estimate for each class.
        size: The total weight of the sample, or None for a population.
        pooling: The requested share of the pooled covariance.
        is_automatic: Whether to raise that share in a class with few rows.
    """
    whitener, shares = linear.whitener, linear.params.shares
    own = covariances * (1 - linear.shrinkage * ~np.eye(len(whitener), dtype=bool))
    whitened_own = whitener.T @ own @ whitener
    whitened_pooled = whitener.T @ linear.covariance @ whitener
    # A direction with no variance within any class gets the same variance in all of them.
    is_null = whitened_pooled.diagonal() < 0.5
    padding = jnp.diag(is_null * (1 - whitened_pooled.diagonal()))

    # A finite size for a population keeps the derivatives finite.
    degrees = count_class_degrees(
        shares * (np.finfo(shares.dtype).max ** 0.25 if size is None else size)
    )
    is_singular = (degrees == 0) | find_singular_classes(
        _mix_covariances(whitened_own, whitened_pooled, pooling) + padding,
        _mix_covariances(own, linear.covariance, pooling),
        linear.means,
        whitener * ~is_null,
    )
    is_too_small = is_automatic & has_few_rows(degrees, linear.rank)
    class_pooling = choose_pooling(pooling, degrees, linear.rank, is_singular | is_too_small)

    whitened = _mix_covariances(whitened_own, whitened_pooled, class_pooling) + padding
    roots = jax.vmap(cholesky)(whitened)
    is_possible = linear.priors > 0
    intercept = jnp.log(jnp.where(is_possible, linear.priors, 1))
    intercept -= jnp.log(roots.diagonal(0, 1, 2)).sum(axis=1)
    return QDAFit(
        linear.params,
        QuadraticRule(
            linear.means,
            jax.vmap(invert_lower)(roots) @ whitener.T,
            jnp.where(is_possible, intercept, ABSENT_CLASS_SCORE),
        ),
        priors=linear.priors,
        means=linear.means,
        covariances=_mix_covariances(own, linear.covariance, class_pooling),
        rank=linear.rank,
        shrinkage=linear.shrinkage,
        pooling=class_pooling,
        too_wide=linear.too_wide,
        too_small=is_too_small & (shares > 0),
        singular=is_singular & (shares > 0) & (class_pooling > pooling),
        status=linear.status,
    )


def flag_class_outliers(fit: QDAFit, sample: Sample) -> QDAFit:
    """Add the distance of each row from its own class, and whether it is an outlier there."""
    rule = cast(QuadraticRule, fit.rule)

    def measure_block(block: tuple[Array, Array]) -> Array:
        squares = compute_squared_mahalanobis(block[0].T, rule.centers, rule.factors)
        return jnp.fmin(jnp.take_along_axis(squares, block[1][None], 0)[0], jnp.inf)

    squares = map_blocks(measure_block, (sample.x, sample.codes), choose_block_rows(fit.means.size))
    cutoff = tabulate_chi_squared(sample.n_features, squares.dtype)[1][fit.rank]
    return fit.copy_with(distances=compute_safe_sqrt(squares), outliers=squares > cutoff)


def _mix_covariances(
    own: Float[Array, "c p p"], pooled: Float[Array, "p p"], pooling: Float[Array, "#c"]
) -> Float[Array, "c p p"]:
    shares = jnp.reshape(pooling, (-1, 1, 1))
    return (1 - shares) * own + shares * pooled
