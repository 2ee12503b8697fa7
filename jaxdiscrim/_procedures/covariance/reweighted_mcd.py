"""Outlier detection in labelled data by the reweighted minimum covariance determinant."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._numerics.kernels.gather import estimate_robust_center
from jaxdiscrim._numerics.kernels.selection import trim_costs
from jaxdiscrim._numerics.linalg.whitening import compute_whitening, has_variation
from jaxdiscrim._procedures.covariance.class_summary import summarize_classes
from jaxdiscrim._procedures.covariance.consistency import tabulate_chi_squared
from jaxdiscrim._procedures.covariance.reweighting import Reweighting
from jaxdiscrim._procedures.covariance.scatter import pack_symmetric
from jaxdiscrim._trimming.concentration import StoppingCriteria
from jaxdiscrim._trimming.determinant import DeterminantCriterion
from jaxdiscrim._trimming.multistart.search import search_clusters
from jaxdiscrim._trimming.partition import Partition
from jaxdiscrim._trimming.rows import Rows

_REWEIGHTING_COUNT = 3
_MEDIAN_ROWS = 255
_MAX_BATCHED_ENTRIES = 2**13
_START_COUNT = 48
_OUTLIER_THRESHOLD = 20  # In typical deviations; applies to columns of mostly tied values.


class OutlierFlags(Pytree):
    """Which rows are outliers.

    Attributes:
        distances: The robust Mahalanobis distance of each row from its class.
        outlying: Whether each row is excluded.
        stretch: The consistency factor, for normal data, of each column's standard deviation
            over the retained rows.
        stages: The intermediate estimates, for the estimating equations.
    """

    distances: Float[Array, " n"]
    outlying: Bool[Array, " n"]
    stretch: Float[Array, " p"]
    stages: Reweighting


def flag_outliers(sample: Sample, n_trimmed: Array, key: PRNGKeyArray) -> OutlierFlags:
    """Pool the rows about their class medians, find the MCD subset, and reweight."""
    deviations, medians, scales = _standardize_deviations(sample)
    # The covariance could be singular in a column of mostly ties, and flag all its other values.
    tied_share = sample.shards.sum(sample.row_weights @ (deviations == 0)) / sample.size
    is_tied = tied_share >= 2 / 3 * (1 - jnp.asarray(n_trimmed, tied_share.dtype) / sample.size)
    tied_deviations = jnp.where(
        is_tied & (abs(deviations) > _OUTLIER_THRESHOLD), abs(deviations), 0
    ).max(axis=1)
    pooled = sample.copy_with(x=jnp.where(is_tied, 0, deviations))
    median, cutoff, factor = tabulate_chi_squared(sample.n_features, deviations.dtype)

    def reweight_rows(state: Any, _: Any) -> tuple[Any, Any]:
        summary = summarize_classes(pooled.copy_with(weights=state[0]))
        whitening = compute_whitening(summary.within, summary.location)
        rank = whitening.kept.sum(dtype=jnp.int32)
        whitened = (pooled.x - summary.means[sample.codes]) @ whitening.matrix
        squared_distances = jnp.fmin((whitened**2).sum(axis=1), jnp.inf)
        _, median_square = trim_costs(
            squared_distances, sample.weights, jnp.floor(sample.size / 2), sample.shards
        )
        rescaling = median[rank] / jnp.where(median_square > 0, median_square, 1)
        squared_distances *= rescaling
        statistics = _correct_for_size(squared_distances, state[0], sample, summary.shares, rank)
        # Each class always retains its nearer half, since its variance may exceed the others'.
        class_medians = _compute_class_medians(squared_distances + tied_deviations**2, sample)
        is_near = squared_distances + tied_deviations**2 <= class_medians[sample.codes]
        is_inlier = ((statistics <= cutoff[rank]) & (tied_deviations == 0)) | is_near
        stage = (
            medians + scales * summary.means,
            pack_symmetric(summary.within * jnp.outer(scales, scales)),
            median_square,
            jnp.maximum(cutoff[rank], class_medians) / rescaling,
        )
        return (sample.row_weights * is_inlier, squared_distances, is_inlier, rank), stage

    kept_weights, threshold = _find_mcd_subset(pooled, n_trimmed, key)
    initial = kept_weights, jnp.zeros_like(kept_weights), kept_weights > 0, jnp.int32(0)
    (_, squared_distances, is_inlier, rank), stages = lax.scan(
        reweight_rows, initial, length=_REWEIGHTING_COUNT
    )
    consistency_factors = jnp.where(is_tied, 1, jnp.sqrt(factor[rank]))
    tied_variances = is_tied * (_OUTLIER_THRESHOLD * scales) ** 2 / stages[-1].mean()
    means, triangles, median_squares, radii = stages
    stages = Reweighting(
        means,
        triangles,
        median_squares,
        radii,
        jnp.where(n_trimmed > 0, threshold, 1),
        tied_variances,
    )
    return OutlierFlags(jnp.sqrt(squared_distances), ~is_inlier, consistency_factors, stages)


def _correct_for_size(
    squared_distances: Float[Array, " n"],
    kept_weights: Float[Array, " n"],
    sample: Sample,
    shares: Float[Array, " c"],
    rank: Array,
) -> Float[Array, " n"]:
    """Correct squared distances so that they are chi-squared in small samples too.

    The estimates use `kept_weights`, so distances are smaller for included than for excluded rows.
    Both are converted to Wilks's lambda for the row against the rest, then to Bartlett's statistic.
    """
    size = sample.shards.sum(kept_weights.sum())
    class_sizes, is_kept = jnp.maximum(size * shares, 2)[sample.codes], kept_weights > 0
    share = (
        squared_distances
        / size
        * class_sizes
        / jnp.where(is_kept, class_sizes - 1, class_sizes + 1)
    )
    log_lambda = jnp.where(is_kept, -jnp.log1p(-jnp.minimum(share, 1)), jnp.log1p(share))
    degrees = size - (shares > 0).sum() - is_kept
    return jnp.maximum(degrees - rank / 2, 1) * log_lambda


def _standardize_deviations(sample: Sample) -> tuple[Float[Array, "n p"], Array, Array]:
    """The rows minus their class medians, over typical nonzero deviations; and those two."""

    def estimate_median(x: Array, weights: Array) -> Array:
        return estimate_robust_center(x, weights, sample.shards, _MEDIAN_ROWS)

    weights, classes = sample.row_weights, np.arange(sample.n_classes, dtype=np.int32)
    medians = _map_passes(
        lambda j: estimate_median(sample.x, weights * (sample.codes == j)), classes, sample
    )
    offsets = sample.x - medians[sample.codes]
    offsets = jnp.where(has_variation(offsets**2, medians[sample.codes]), offsets, 0)
    scales = _map_passes(
        lambda magnitudes: estimate_median(magnitudes[:, None], weights * (magnitudes > 0))[0],
        abs(offsets).T,
        sample,
    )
    scales = jnp.where(scales > 0, scales, 1)
    return offsets / scales, medians, scales


def _find_mcd_subset(pooled: Sample, n_trimmed: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
    """The row weights of the MCD subset, and its largest squared distance."""
    criterion, limit = DeterminantCriterion(), float(jnp.finfo(pooled.x.dtype).max) ** 0.45
    rows = Rows.from_sample(pooled.copy_with(x=jnp.clip(pooled.x, -limit, limit)), n_trimmed)
    stopping_criteria = StoppingCriteria(jnp.int32(100), jnp.asarray(1e-6, pooled.x.dtype))
    run = search_clusters(criterion, rows, 1, _START_COUNT, stopping_criteria, key)
    partition = Partition.from_costs(rows, criterion.assign(run.clusters, rows))
    return partition.members(rows)[1], 2 * partition.cut.threshold


def _compute_class_medians(squared_distances: Float[Array, " n"], sample: Sample) -> Array:
    def compute_class_median(j: Array) -> Array:
        weights = sample.row_weights * (sample.codes == j)
        total = sample.shards.sum(weights.sum())
        return trim_costs(squared_distances, weights, total / 2, sample.shards)[1]

    return _map_passes(compute_class_median, np.arange(sample.n_classes, dtype=np.int32), sample)


def _map_passes(function: Callable[[Array], Array], items: Any, sample: Sample) -> Array:
    """Map a pass over the rows. A few short passes are batched, since a loop compiles slower."""
    is_small = len(items) * sample.n_rows <= _MAX_BATCHED_ENTRIES
    return jax.vmap(function)(items) if is_small else lax.map(function, items)
