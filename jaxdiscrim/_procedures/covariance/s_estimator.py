"""The biweight S-estimator of location and scatter (Davies, 1987; Lopuhaä, 1989)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._data.typing import ScalarLike
from jaxdiscrim._data.validation import read_count, read_scalar, require_valid
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.buckets import choose_bucket_size
from jaxdiscrim._execution.custom_jvp import attach_surrogate_derivatives
from jaxdiscrim._numerics.linalg.factorizations import invert_matrix
from jaxdiscrim._numerics.probability.hash_random import draw_uniforms
from jaxdiscrim._procedures.covariance.consistency import solve_biweight_threshold
from jaxdiscrim._procedures.covariance.mcd import search_subsets
from jaxdiscrim._procedures.covariance.scatter import (
    Estimate,
    ScatterEstimator,
    ScatterFit,
    count_required_rows,
    pack_symmetric,
    standardize_rows,
)
from jaxdiscrim._trimming.criterion import Clusters
from jaxdiscrim._trimming.determinant import compute_cluster_distances, fit_weighted_rows
from jaxdiscrim._trimming.multistart.search import draw_stratified_uniforms
from jaxdiscrim._trimming.row_counts import cast_row_count
from jaxdiscrim._trimming.rows import Rows

_MAX_ITERATIONS = 1000
_SCALE_STEP_COUNT = 2
_MIN_SUBSAMPLE_ROWS, _SUBSAMPLE_ROWS_PER_COLUMN = 1024, 50


class SEstimator(ScatterEstimator):
    """The location and scatter of least determinant whose mean biweight loss equals `breakdown`.

    The loss of a row at the Mahalanobis distance d is `1 - (1 - d^2 / c^2)^3`, and 1 beyond c. That
    constant makes the scatter consistent for normal data. The search starts from the half of the
    rows with the least determinant and from all the rows, and keeps the better result.

    Args:
        breakdown: The share of outliers to tolerate, at most 0.5. Less gives higher efficiency.
        n_init: The number of starts of the search for that half.
        missing: "raise" or "drop", for rows with missing values.

    Example:
        >>> import jaxdiscrim as jd
        >>> fit = jd.SEstimator().fit([1, 2, 3, 4, 5, 6, 7, 9999])
        >>> fit.location.round(6).tolist(), fit.outliers.nonzero()[0].tolist()
        ([4.0], [7])
    """

    breakdown: Float[Array, ""]
    n_init: int = static()

    def __init__(
        self, breakdown: ScalarLike = 0.5, *, n_init: int = 32, missing: str = "raise"
    ) -> None:
        share = read_scalar(breakdown, "breakdown")
        require_valid((share > 0) & (share <= 0.5), share, "breakdown", "a share in (0, 0.5]")
        self._store(missing=self.read_missing(missing))
        self._store(breakdown=share, n_init=read_count(n_init, "n_init"))

    def status(self, distribution: Distribution) -> Int[Array, ""]:
        is_valid = (self.breakdown > 0) & (self.breakdown <= 0.5)
        if isinstance(distribution, Sample):
            is_valid &= distribution.size >= count_required_rows(distribution.n_features)
        return find_first_failure((is_valid, Status.BAD_SETTING))

    def equations(self, params: Estimate, distribution: Distribution) -> Estimate:
        rank = params.rank
        threshold = solve_biweight_threshold(jnp.asarray(self.breakdown), rank)
        integrals = distribution.integrate_cells(params.make_cell(threshold).copy_with(power=2))
        mass, first, second, cost = jax.tree.leaves(
            jax.tree.map(lambda part: part[0] / threshold**2, integrals)
        )
        # The first two terms fix the shape and have no trace, and the last fixes the scale.
        excess_loss = 1 - (mass - cost / threshold) - self.breakdown
        return Estimate(
            first, rank * pack_symmetric(second) - (cost - excess_loss) * params.triangle
        )

    def solve(self, sample: Sample, key: PRNGKeyArray) -> Estimate:
        return self._search(sample, key)[0]

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> ScatterFit:
        params, converged = self._search(sample, key)
        return self.report(params, sample).copy_with(converged=converged)

    def _search(self, sample: Sample, key: PRNGKeyArray) -> tuple[Estimate, Bool[Array, ""]]:
        fixed, breakdown = lax.stop_gradient((sample, jnp.asarray(self.breakdown)))
        half = cast_row_count(fixed, (fixed.size - fixed.n_features) // 2)
        rows, origin, scales = standardize_rows(fixed, half)
        row_count = max(_MIN_SUBSAMPLE_ROWS, _SUBSAMPLE_ROWS_PER_COLUMN * sample.n_features)
        search_rows, is_small = rows, choose_bucket_size(sample.n_rows) <= 2 * row_count
        if not is_small:
            offsets = draw_uniforms(key, 0, (row_count,), origin.dtype)
            search_rows = rows.subsample(draw_stratified_uniforms(offsets))
        run, _, kept_weights = search_subsets(search_rows, self.n_init, key)
        weights = jnp.stack([kept_weights, search_rows.sample.row_weights])
        starts = jax.vmap(fit_weighted_rows, (None, None, 0))(run.clusters, search_rows, weights)
        # An extreme row can hide directions from the second start, and ties from the first.
        rank = jax.vmap(lambda start: Estimate.from_cluster(start, origin, scales).rank)(
            starts
        ).max()
        threshold = solve_biweight_threshold(breakdown, rank)
        results = jax.vmap(lambda start: _reweight_rows(search_rows, start, threshold, breakdown))(
            starts
        )
        clusters, variances, _ = results
        log_volumes = clusters.shapes.log_volumes[:, 0] + rank * jnp.log(variances) / 2
        index = jnp.fmin(log_volumes, jnp.inf).argmin()
        cluster, variance, converged = jax.tree.map(lambda leaf: leaf[index], results)
        if not is_small:
            cluster, variance, converged = _reweight_rows(rows, cluster, threshold, breakdown)
        params = Estimate.from_cluster(cluster, origin, scales, variance)
        return attach_surrogate_derivatives(_follow_root, params, self, sample, params), converged


def _reweight_rows(
    rows: Rows, start: Clusters, threshold: Array, breakdown: Array
) -> tuple[Clusters, Float[Array, ""], Bool[Array, ""]]:
    """Alternate the scale and the weighted moments. The scatter is their product."""
    weights, tolerance = rows.sample.row_weights, float(jnp.finfo(threshold.dtype).eps) ** 0.5

    def run_iteration(state: tuple[Any, ...]) -> tuple[Any, ...]:
        cluster, variance, _, step = state
        squares = compute_cluster_distances(cluster, rows) / threshold

        def update_variance(variance: Array, _: None) -> tuple[Array, None]:
            depths = jnp.maximum(1 - squares / variance, 0)
            sums = rows.shards.sum((weights @ depths**2, weights @ depths**3))
            second, third = (total / rows.sample.size for total in sums)
            # Newton's step in the logarithm, limited where the loss is flat.
            change = (1 - third - breakdown) / jnp.maximum(3 * (second - third), 1e-9)
            return variance * jnp.exp(jnp.clip(change, -1, 1)), None

        new_variance, _ = lax.scan(update_variance, variance, length=_SCALE_STEP_COUNT)
        depths = jnp.maximum(1 - squares / new_variance, 0)
        moved = fit_weighted_rows(cluster, rows, weights * depths**2)
        volume_change = cluster.shapes.log_volumes[0] - moved.shapes.log_volumes[0]
        moved_variance = new_variance * jnp.exp(2 * volume_change / len(rows.columns))
        scatters = [
            v * c.shapes.scatters[0] for v, c in ((variance, cluster), (moved_variance, moved))
        ]
        deviations = jnp.sqrt(scatters[0].diagonal() + tolerance)
        changes = jnp.r_[
            (moved.centers - cluster.centers), (scatters[1] - scatters[0]) / deviations[:, None]
        ]
        return moved, moved_variance, abs(changes / deviations).max(), step + 1

    one = jnp.ones((), threshold.dtype)
    cluster, variance, change, _ = lax.while_loop(
        lambda state: (state[2] > tolerance) & (state[3] < _MAX_ITERATIONS),
        run_iteration,
        (start, one, one, np.int32(0)),
    )
    return cluster, variance, change <= tolerance


def _follow_root(procedure: SEstimator, sample: Sample, params: Estimate) -> Estimate:
    """`params`, with the derivatives of the root of the equations in the data and the settings."""
    root, unflatten = ravel_pytree(params)

    def solve_linear(differentiate: Any, tangent: Array) -> Array:
        return invert_matrix(jax.jacfwd(differentiate)(tangent))[0] @ tangent

    def compute_residuals(point: Array) -> Array:
        return ravel_pytree(procedure.equations(unflatten(point), sample))[0]

    return unflatten(lax.custom_root(compute_residuals, root, lambda _, root: root, solve_linear))
