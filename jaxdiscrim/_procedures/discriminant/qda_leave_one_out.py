"""Closed-form leave-one-out scores of QDA, at any pooling.

Without a row of weight w and offset r from its class mean, that mean moves by `-g r`, where
`g = w / (class weight - w)`. The scatter of that class and the pooled scatter both lose
`w (1 + g) r r'`. The new distances and determinants follow by Sherman and Morrison's formula.
All quantities are in the coordinates that whiten the pooled covariance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import choose_block_rows, map_blocks
from jaxdiscrim._numerics.linalg.factorizations import eigh
from jaxdiscrim._numerics.neighbors.distances import sum_squares
from jaxdiscrim._procedures.discriminant.lda_fit import LDAFit
from jaxdiscrim._procedures.discriminant.leave_one_out import (
    MIN_DEGREES_PER_COLUMN,
    Decision,
    LeftOut,
)
from jaxdiscrim._procedures.discriminant.qda_fit import QDAFit
from jaxdiscrim._procedures.discriminant.qda_pooling import (
    choose_pooling,
    count_class_degrees,
    has_few_rows,
)
from jaxdiscrim._rules.rules import QuadraticRule

# A downdate that leaves a smaller fraction of a variance is inaccurate, or changes the rank.
_MIN_REMAINDER = 1e-6


class _Downdate(NamedTuple):
    """A block of rows, and the covariances without each.

    Without row i, class k has `own[k, i] * scatter_k + pooled[k, i] * I - loss[k, i] * r r'`.

    Attributes:
        offsets: r, the offset of each row from its class mean, in the original columns.
        stretch: 1 + g, by which that offset grows.
    """

    x: Float[Array, "n p"]
    offsets: Float[Array, "n p"]
    is_own_class: Bool[Array, "c n"]
    stretch: Float[Array, " n"]
    own: Float[Array, "c n"]
    pooled: Float[Array, "c n"]
    loss: Float[Array, "c n"]


# The log determinants plus the squared distances, and whether each row's downdate is stable.
type _Deviances = Callable[[_Downdate], tuple[Float[Array, "c n"], Bool[Array, " n"]]]


def predict_left_out_qda(
    sample: Sample,
    fit: QDAFit,
    linear: LDAFit,
    decide: Decision,
    *,
    pooling: Any,
    has_fixed_priors: bool,
    is_automatic: Any,
    may_shrink: bool,
    is_pooled: bool,
) -> LeftOut:
    """The prediction for each row by QDA without it.

    Args:
        sample: The training sample.
        fit: Its fit, without shrinkage.
        linear: The LDA fit with the same moments.
        decide: The step from posteriors to predictions.
        pooling: The setting of that name.
        has_fixed_priors: Whether the priors are given, and not estimated.
        is_automatic: Whether a class with few rows is pooled automatically.
        may_shrink: Whether the correlations are shrunk automatically when n - c < 2 p.
        is_pooled: False selects a faster formula, which is valid if no class is pooled.
    """
    size, shares, rank = sample.size, fit.params.shares, fit.rank
    class_sizes, n_present = size * shares, fit.params.present.sum()
    is_absent = ~fit.params.present[:, None]
    make_deviances = _make_pooled_deviances if is_pooled else _make_separate_deviances
    compute_deviances = make_deviances(fit, linear, class_sizes)
    n_positive = sample.n_positive

    def predict_block(block: tuple[Array, Array, Array]) -> LeftOut:
        x, codes, weights = block
        is_own_class = codes == jnp.arange(sample.n_classes)[:, None]
        remaining_sizes = class_sizes[:, None] - weights * is_own_class
        stretch = class_sizes[codes] / (class_sizes[codes] - weights)
        # Weights are rescaled to total at least the number of rows.
        scale = jnp.maximum((n_positive - (weights > 0)) / (size - weights), 1)
        degrees = count_class_degrees(scale * remaining_sizes)
        pooled_degrees = scale * (size - weights) - n_present
        is_deficient = is_automatic & has_few_rows(degrees, rank)
        is_deficient |= (degrees == 0) | fit.singular[:, None]
        share = choose_pooling(pooling, degrees, rank, is_deficient)
        own = (1 - share) * scale / jnp.where(degrees > 0, degrees, 1)
        pooled = share * scale / pooled_degrees
        offsets = x - fit.means[codes]
        loss = weights * stretch * (pooled + own * is_own_class)
        deviances, is_valid = compute_deviances(
            _Downdate(x, offsets, is_own_class, stretch, own, pooled * (size - n_present), loss)
        )
        if is_pooled:
            leverage = weights * stretch * sum_squares(linear.whitener.T @ offsets.T)
            is_valid &= leverage < (1 - _MIN_REMAINDER) * (size - n_present)
        else:
            is_valid &= ((share == 0) | is_absent).all(axis=0)
        is_valid &= (stretch > 0) & (stretch < 1 / _MIN_REMAINDER)
        is_valid &= pooled_degrees >= (MIN_DEGREES_PER_COLUMN if may_shrink else 1) * rank
        priors = fit.priors[:, None] if has_fixed_priors else remaining_sizes
        surprisals = jnp.where(is_absent, np.inf, deviances / 2 - jnp.log(priors))
        minima = surprisals.min(axis=0)
        return decide(surprisals - minima, is_valid & jnp.isfinite(minima))

    rows = sample.x, sample.codes, sample.row_weights
    return map_blocks(predict_block, rows, choose_block_rows(2 * fit.means.size))


def _make_separate_deviances(fit: QDAFit, linear: LDAFit, class_sizes: Array) -> _Deviances:
    """Without pooling, only the covariance of the row's own class changes its shape."""
    degrees = jnp.maximum(count_class_degrees(class_sizes), 1e-30)[:, None]
    rule = cast(QuadraticRule, fit.get_scoring_rule())
    log_determinants = 2 * (jnp.log(fit.priors) - rule.intercept)
    log_determinants = jnp.where(fit.priors > 0, log_determinants, 0)[:, None]
    # One product serves all classes. The sample is in float64, so the subtraction is accurate.
    origin, factors = linear.params.center, jnp.moveaxis(rule.factors, 1, 0)
    whitened_means = (factors * (fit.means - origin)).sum(axis=2, keepdims=True)

    def compute_deviances(rows: _Downdate) -> tuple[Array, Array]:
        factor = rows.own * degrees
        distances = sum_squares(factors @ (rows.x - origin).T - whitened_means) / factor
        remainder = 1 - jnp.where(rows.is_own_class, rows.loss * distances, 0).sum(axis=0)
        distances = jnp.where(
            rows.is_own_class,
            distances * (rows.stretch**2 / remainder) + jnp.log(remainder),
            distances,
        )
        return log_determinants + fit.rank * jnp.log(factor) + distances, remainder > _MIN_REMAINDER

    return compute_deviances


def _make_pooled_deviances(fit: QDAFit, linear: LDAFit, class_sizes: Array) -> _Deviances:
    """On the eigenvectors of a class's scatter, every mixture of it with I is diagonal."""
    whitener = linear.whitener
    scatters = whitener.T @ fit.params.covariances @ whitener * class_sizes[:, None, None]
    values, vectors = jax.vmap(eigh)(scatters)
    projections = (whitener @ vectors).mT
    null_count = len(whitener) - fit.rank

    def compute_deviances(rows: _Downdate) -> tuple[Array, Array]:
        variances = rows.own[:, None] * values[:, :, None] + rows.pooled[:, None]
        offsets = projections @ rows.offsets.T
        targets = projections @ (rows.x.T - fit.means[:, :, None])
        targets *= jnp.where(rows.is_own_class, rows.stretch, 1)[:, None]
        # The directions in which nothing varies have zero offsets, and eigenvalues of zero.
        is_kept = (jnp.arange(len(whitener)) >= null_count)[:, None]
        variances = jnp.where(is_kept | (rows.pooled[:, None] > 0), variances, 1)
        log_determinants = (jnp.log(variances) * is_kept).sum(axis=1)
        remainder = 1 - rows.loss * (offsets**2 / variances).sum(axis=1)
        distances = (targets**2 / variances).sum(axis=1)
        distances += rows.loss / remainder * (offsets * targets / variances).sum(axis=1) ** 2
        deviances = log_determinants + jnp.log(remainder) + distances
        return deviances, (remainder > _MIN_REMAINDER).all(axis=0)

    return compute_deviances
