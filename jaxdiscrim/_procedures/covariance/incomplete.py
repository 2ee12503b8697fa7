"""Maximum likelihood for normal classes with missing cells, by EM (Dempster et al., 1977)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.factors import get_source_column
from jaxdiscrim._distributions.base import ClassMoments, Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import sum_blocks
from jaxdiscrim._execution.custom_jvp import attach_surrogate_derivatives
from jaxdiscrim._numerics.linalg.conditioning import (
    MissingBlocks,
    choose_conditioning_rows,
    dispatch_by_missing_count,
    whiten_covariances,
)
from jaxdiscrim._numerics.linalg.whitening import has_variation

MAX_EM_ITERATIONS = 2000
EM_CAVEAT = (
    f"EM did not converge in {MAX_EM_ITERATIONS} iterations, so the observed cells barely "
    "determine the estimates; drop the columns that are mostly missing."
)
_MAX_FEATURES = 1000


class EMEstimate(Pytree):
    """The maximum-likelihood estimates.

    Attributes:
        shares: The probability of each class.
        means: The mean of each class; zero for a class with no rows.
        covariances: The pooled covariance, or one for each class. Divisors are the row counts.
        converged: Whether EM stopped before its iteration limit.
        status: `BAD_DATA` if a class has no observed cell in some column.
    """

    shares: Float[Array, " c"]
    means: Float[Array, "c p"]
    covariances: Float[Array, "g p p"]
    converged: Bool[Array, ""]
    status: Int[Array, ""]


def estimate_by_em(
    sample: Sample, is_pooled: bool = False, covariance: Float[Array, "p p"] | None = None
) -> EMEstimate:
    """Estimate the class means and covariances, if the cells are missing at random.

    Args:
        sample: A labelled sample whose `x` may hold NaN.
        is_pooled: Whether the classes share one covariance.
        covariance: That covariance, if it is known. Only the means are then estimated.
    """
    origins, variances, is_identified = _summarize_observed_cells(lax.stop_gradient(sample))
    shares = sample.shards.sum(_sum_by_class(sample, sample.row_weights)) / sample.size
    is_varying = has_variation(variances, abs(origins).max(axis=0))
    if covariance is not None:
        variances, is_varying = lax.stop_gradient(covariance).diagonal(), jnp.ones_like(is_varying)
    # In standard units about the class means, one tolerance serves every parameter.
    deviations = jnp.sqrt(jnp.where(is_varying, variances, 0))
    scales = is_varying / jnp.where(is_varying, deviations, 1)
    standardized = sample.copy_with(x=(sample.x - origins[sample.codes]) * scales)
    known = None if covariance is None else covariance * jnp.outer(scales, scales)

    identity = jnp.diag(is_varying.astype(scales.dtype))
    group_count = 1 if is_pooled else sample.n_classes
    start, unflatten = ravel_pytree((origins * 0, jnp.stack([identity] * group_count)))

    def update_flat(data: Any, point: Array) -> Array:
        return ravel_pytree(_run_em_step(*data, *unflatten(point)))[0]

    data = standardized, known
    point, converged = _iterate_map(functools.partial(update_flat, lax.stop_gradient(data)), start)
    point = attach_surrogate_derivatives(
        functools.partial(_differentiate_fixed_point, update_flat), point, data, point
    )
    shifts, covariances = unflatten(point)
    return EMEstimate(
        shares,
        origins + shifts * deviations,
        covariances * jnp.outer(deviations, deviations),
        converged,
        find_first_failure((is_identified, Status.BAD_DATA)),
    )


def compute_expected_moments(
    sample: Sample, means: Float[Array, "c p"], covariances: Float[Array, "g p p"]
) -> ClassMoments:
    """The E-step: the class moments about `means`, expected given the observed cells.

    `scatter` has one matrix for each of `covariances`. All are averages over the whole sample.
    """
    g, p, _ = covariances.shape
    variances = lax.stop_gradient(covariances).diagonal(0, 1, 2).max(axis=0)
    is_varying = has_variation(variances, abs(means).max(axis=0))
    scales = lax.rsqrt(jnp.where(is_varying, variances, 1))
    units = jnp.outer(scales * is_varying, scales * is_varying)
    whiteners = whiten_covariances(covariances * units + jnp.diag(~is_varying))
    precisions = whiteners.mT @ whiteners

    def sum_block(block: tuple[Array, Array, Array], is_counted: Array) -> ClassMoments:
        x, codes, weights = block
        is_missing, weights, groups = jnp.isnan(x), weights * is_counted, codes * (g > 1)
        offsets = jnp.where(is_missing, 0, x - means[codes]) * scales
        in_group = jax.nn.one_hot(groups, g, dtype=x.dtype, axis=0)[..., None]
        products = (in_group * (offsets @ precisions)).sum(axis=0)

        def condition_rows(width: int) -> tuple[Array, Array]:
            blocks = MissingBlocks.from_precisions(precisions, groups, is_missing, width)
            return blocks.impute(offsets, products), blocks.sum_covariances(groups, weights, g)

        imputed, conditional = dispatch_by_missing_count(condition_rows, is_missing)
        memberships = jax.nn.one_hot(codes, len(means), dtype=x.dtype, axis=0) * weights
        scatter = (in_group * weights[:, None] * imputed).mT @ imputed
        scatter += conditional * jnp.outer(is_varying, is_varying)
        return ClassMoments(memberships.sum(axis=1), memberships @ imputed, scatter)

    rows = sample.x, sample.codes, sample.row_weights
    sums = sample.shards.sum(sum_blocks(sum_block, rows, choose_conditioning_rows(p, len(means))))
    return ClassMoments(
        sums.mass / sample.size,
        sums.first / scales / sample.size,
        sums.scatter / jnp.outer(scales, scales) / sample.size,
    )


def has_missing_cells(distribution: Distribution | None) -> bool:
    """Whether `distribution` is a sample that may hold NaN."""
    return isinstance(distribution, Sample) and distribution.has_missing


def require_observed_columns(sample: Distribution) -> None:
    """Raise if a concrete sample has a class with no observed cell in some column."""
    if not isinstance(sample, Sample) or not sample.has_missing:
        return
    if sample.n_features > _MAX_FEATURES:
        raise ValueError(
            f'missing="marginalize" takes at most {_MAX_FEATURES} columns, got '
            f"{sample.n_features}; screen the columns first."
        )
    if not is_concrete(sample) or not getattr(sample.x, "is_fully_addressable", True):
        return
    is_missing, is_used = np.isnan(np.asarray(sample.x)), sample.host_weights > 0
    for code, label in enumerate(sample.classes or ()):
        is_member = is_used & (np.asarray(sample.y) == code)
        if is_member.any() and (is_unobserved := is_missing[is_member].all(axis=0)).any():
            index = int(is_unobserved.argmax())
            column = get_source_column(sample.columns[index]) if sample.columns else index
            raise ValueError(
                f"Column {column!r} of x is missing in every row of the class {label!r}, so its "
                "mean there cannot be estimated; drop the column or the class."
            )


def compute_observed_shares(sample: Sample) -> Float[Array, " c"]:
    """The share of each class's weight in its least observed column."""
    weights = sample.row_weights
    observed = _sum_by_class(sample, weights[:, None] * ~jnp.isnan(sample.x))
    observed, totals = sample.shards.sum((observed, _sum_by_class(sample, weights)))
    return observed.min(axis=1) / jnp.where(totals > 0, totals, 1)


def _sum_by_class(sample: Sample, values: Array) -> Array:
    return jax.ops.segment_sum(values, sample.codes, sample.n_classes)


def _summarize_observed_cells(sample: Sample) -> tuple[Array, Array, Bool[Array, ""]]:
    """The class means and pooled variances of the observed cells, and whether all means exist."""
    weights = sample.row_weights[:, None] * ~jnp.isnan(sample.x)
    totals = sample.shards.sum(_sum_by_class(sample, weights))
    is_observed = totals > 0

    def compute_offsets(origins: Array) -> Array:
        return jnp.where(weights > 0, sample.x - origins[sample.codes], 0)

    # About an observed cell, the mean of a constant column is exact.
    cells = jnp.where(weights > 0, sample.x, jnp.inf)
    minima = sample.shards.min(jax.ops.segment_min(cells, sample.codes, sample.n_classes))
    minima = jnp.where(is_observed, minima, 0)
    sums = sample.shards.sum(_sum_by_class(sample, weights * compute_offsets(minima)))
    means = minima + sums / jnp.where(is_observed, totals, 1)
    squares = sample.shards.sum((weights * compute_offsets(means) ** 2).sum(axis=0))
    is_present = sample.shards.sum(_sum_by_class(sample, sample.row_weights)) > 0
    return means, squares / totals.sum(axis=0), (is_observed | ~is_present[:, None]).all()


def _run_em_step(
    sample: Sample, known_covariance: Array | None, means: Array, covariances: Array
) -> tuple[Array, Array]:
    if known_covariance is not None:
        covariances = known_covariance[None]
    moments = compute_expected_moments(sample, means, covariances)
    masses = jnp.where(moments.mass > 0, moments.mass, 1)
    shifts = moments.first / masses[:, None]
    if len(covariances) == 1:
        updated = moments.scatter - moments.first.T @ shifts
    else:
        updated = moments.scatter / masses[:, None, None] - shifts[:, None] * shifts[..., None]
    return means + shifts, (updated + updated.mT) / 2


def _iterate_map(update: Callable[[Array], Array], start: Array) -> tuple[Array, Bool[Array, ""]]:
    """The fixed point of a contraction, and whether it was reached.

    An ill-conditioned covariance adds rounding noise to each step. The iteration therefore also
    ends when a step is below a looser tolerance, and no smaller than the step before it.
    """
    eps = jnp.finfo(start.dtype).eps

    def run_iteration(state: tuple[Array, ...]) -> tuple[Array, ...]:
        point, last_change, count, _ = state
        updated = update(point)
        change = abs(updated - point).max() / jnp.maximum(abs(updated).max(), eps**4)
        has_stalled = (change < eps**0.4) & (change >= last_change)
        return updated, change, count + 1, ~(change > eps**0.75) | has_stalled

    initial: Any = start, jnp.full((), jnp.inf, start.dtype), jnp.int32(0), jnp.bool_(False)
    point, _, _, converged = lax.while_loop(
        lambda state: ~state[3] & (state[2] < MAX_EM_ITERATIONS), run_iteration, initial
    )
    return point, converged


def _differentiate_fixed_point(
    update: Callable[[Any, Array], Array], data: Any, point: Array
) -> Array:
    """`point`, with the derivatives in `data` of the fixed point of `update`."""

    def solve_linear(apply: Callable[[Array], Array], target: Array) -> Array:
        # `apply` is the Jacobian of a contraction minus the identity.
        return _iterate_map(lambda vector: vector + apply(vector) - target, -target)[0]

    return lax.custom_root(
        lambda vector: update(data, vector) - vector,
        point,
        lambda _, root: root,
        lambda apply, target: lax.custom_linear_solve(apply, target, solve_linear, solve_linear),
    )
