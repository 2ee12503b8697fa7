"""The minimum covariance determinant estimator (Rousseeuw, 1985)."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._data.typing import ScalarLike
from jaxdiscrim._data.validation import read_count, read_scalar, require_valid
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.buckets import choose_bucket_size
from jaxdiscrim._execution.custom_jvp import forbid_derivative_at_zero
from jaxdiscrim._procedures.covariance.consistency import (
    compute_size_factors,
    compute_trimming_factor,
    tabulate_chi_squared,
)
from jaxdiscrim._procedures.covariance.scatter import (
    Estimate,
    ScatterEstimator,
    ScatterFit,
    count_required_rows,
    find_independent_robustly,
    standardize_rows,
)
from jaxdiscrim._trimming.concentration import Run, StoppingCriteria
from jaxdiscrim._trimming.determinant import (
    DeterminantCriterion,
    compute_cluster_distances,
    fit_weighted_rows,
)
from jaxdiscrim._trimming.multistart.rival import Rival
from jaxdiscrim._trimming.multistart.search import search_with_rival
from jaxdiscrim._trimming.partition import Partition
from jaxdiscrim._trimming.row_counts import (
    cast_row_count,
    count_trimmed,
    forbid_trimming_derivative,
)
from jaxdiscrim._trimming.rows import Rows

_MAX_ITERATIONS = 500


class MCDParams(Estimate):
    """The final estimate, and what defines it.

    Attributes:
        raw: The estimate before reweighting, or None if there is none.
        threshold: The largest squared distance in the raw subset, or 1 if nothing is trimmed.
    """

    raw: Estimate | None
    threshold: Float[Array, ""]


class MCD(ScatterEstimator):
    """The mean and covariance of the share 1 - alpha of the rows with the least determinant.

    The covariance is scaled to be consistent for normal data, and corrected for small samples
    (Pison, Van Aelst and Willems, 2002). `jax.grad` of a fit holds the subsets fixed.

    Args:
        alpha: The share of the weight to trim, at most 0.5. At least (n + p + 1) // 2 rows are
            kept, which gives the highest breakdown point.
        reweight: Whether to estimate again, from all rows within the 97.5% ellipsoid.
        n_init: The number of starts. The default falls from 192 to 32 as the data grow.
        missing: "raise" or "drop", for rows with missing values.

    Example:
        >>> import jaxdiscrim as jd
        >>> fit = jd.MCD().fit([1, 2, 3, 4, 5, 6, 7, 9999])
        >>> fit.location.round(6).tolist(), fit.outliers.nonzero()[0].tolist()
        ([4.0], [7])
    """

    alpha: Float[Array, ""]
    reweight: bool = static()
    n_init: int | None = static()

    def __init__(
        self,
        alpha: ScalarLike = 0.25,
        reweight: bool = True,
        *,
        n_init: int | None = None,
        missing: str = "raise",
    ) -> None:
        share = read_scalar(alpha, "alpha")
        require_valid((share >= 0) & (share <= 0.5), share, "alpha", "a share from 0 to 0.5")
        n_init = None if n_init is None else read_count(n_init, "n_init")
        self._store(missing=self.read_missing(missing))
        self._store(alpha=share, reweight=bool(reweight), n_init=n_init)

    def prepare(self, distribution: Distribution) -> Self:
        if isinstance(distribution, Sample):
            return (
                super()
                .prepare(distribution)
                .copy_with(alpha=forbid_trimming_derivative(self.alpha))
            )
        reason = "At alpha = 0 the derivatives in alpha diverge; differentiate at a positive alpha."
        return self.copy_with(alpha=forbid_derivative_at_zero(self.alpha, reason))

    def status(self, distribution: Distribution) -> Int[Array, ""]:
        is_valid = (self.alpha >= 0) & (self.alpha <= 0.5)
        if isinstance(distribution, Sample):
            is_valid &= distribution.size >= count_required_rows(distribution.n_features)
        return find_first_failure((is_valid, Status.BAD_SETTING))

    def equations(self, params: MCDParams, distribution: Distribution) -> MCDParams:
        raw = params if params.raw is None else params.raw
        kept, factors = self._compute_factors(distribution, raw.rank)
        subset = distribution.integrate_cells(
            raw.make_cell(jnp.where(kept < 1, params.threshold, np.inf), kept)
        )
        excess = jnp.where(kept < 1, subset.mass[0] - kept, params.threshold - 1)
        raw_residuals = raw.compute_residuals(subset, raw.location, factors[0])
        if params.raw is None:
            return MCDParams(**vars(raw_residuals), raw=None, threshold=excess)
        cutoff = tabulate_chi_squared(len(raw.location), raw.location.dtype)[1][raw.rank]
        inliers = distribution.integrate_cells(raw.make_cell(cutoff))
        factor = factors[1] * _compute_bias_correction(distribution, inliers.mass[0])
        residuals = params.compute_residuals(inliers, raw.location, factor)
        return MCDParams(**vars(residuals), raw=raw_residuals, threshold=excess)

    def solve(self, sample: Sample, key: PRNGKeyArray) -> MCDParams:
        return self._search(sample, key)[0]

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> ScatterFit:
        params, run, rival = self._search(sample, key)
        return self.report(params, sample).copy_with(converged=run.converged, rival=rival)

    def _search(self, sample: Sample, key: PRNGKeyArray) -> tuple[MCDParams, Run, Rival]:
        rows, origin, scales = standardize_rows(sample, self._count_trimmed(sample))
        run, rival, kept_weights = search_subsets(
            rows, self.n_init or choose_start_count(sample), key
        )
        subset = fit_weighted_rows(run.clusters, rows, kept_weights)
        rank = Estimate.from_cluster(subset, origin, scales).rank
        kept, factors = self._compute_factors(sample, rank)
        raw = Estimate.from_cluster(subset, origin, scales, factors[0])
        threshold = jnp.where(kept < 1, 2 * run.threshold / factors[0], 1)
        rival = rival.copy_with(centers=origin + scales * rival.centers)
        if not self.reweight:
            return MCDParams(**vars(raw), raw=None, threshold=threshold), run, rival
        cutoff = tabulate_chi_squared(sample.n_features, origin.dtype)[1][rank]
        is_inlier = (
            compute_cluster_distances(*lax.stop_gradient((subset, rows))) <= cutoff * factors[0]
        )
        inliers = fit_weighted_rows(run.clusters, rows, sample.row_weights * is_inlier)
        factor = factors[1] * _compute_bias_correction(sample, inliers.sizes[0] / sample.size)
        final = Estimate.from_cluster(inliers, origin, scales, factor)
        return MCDParams(**vars(final), raw=raw, threshold=threshold), run, rival

    def _count_trimmed(self, sample: Sample) -> Array:
        sample = lax.stop_gradient(sample)
        max_count = sample.size - (sample.size + sample.n_features + 1) // 2
        return cast_row_count(sample, jnp.minimum(count_trimmed(self.alpha, sample), max_count))

    def _compute_factors(
        self, distribution: Distribution, rank: Int[Array, ""]
    ) -> tuple[Float[Array, ""], Float[Array, "2"]]:
        """The mass of the raw subset, and the factors of the raw and reweighted covariances."""
        kept, corrections = jnp.asarray(1 - self.alpha), jnp.ones(2, self.alpha.dtype)
        if isinstance(distribution, Sample):
            size = jnp.asarray(lax.stop_gradient(distribution.size), kept.dtype)
            subset_size = size - self._count_trimmed(distribution)
            kept = subset_size / size
            corrections = compute_size_factors(size, subset_size, 1 - self.alpha, rank)
            corrections = corrections.at[0].mul(_compute_bias_correction(distribution, kept))
        reweighting = tabulate_chi_squared(distribution.n_features, kept.dtype)[2][rank]
        return kept, corrections * jnp.stack([compute_trimming_factor(kept, rank), reweighting])


def choose_start_count(sample: Sample) -> int:
    """Small samples have the most local optima, and a start is fast there."""
    n = choose_bucket_size(sample.n_rows)
    return int(np.clip(16_384 / n, 64, 192) if n <= 1024 else max(64 * (1024 / n) ** 0.5, 32))


def search_subsets(
    rows: Rows, n_init: int, key: PRNGKeyArray
) -> tuple[Run, Rival, Float[Array, " n"]]:
    """The subset of standardised rows with the least determinant, and the weights that it keeps."""
    rows, criterion = _zero_redundant_columns(lax.stop_gradient(rows)), DeterminantCriterion()
    limits = StoppingCriteria(jnp.int32(_MAX_ITERATIONS), jnp.asarray(1e-9, rows.columns.dtype))
    run, rival = search_with_rival(criterion, rows, 1, n_init, limits, key)
    partition = Partition.from_costs(rows, criterion.assign(run.clusters, rows), run.threshold)
    return run.copy_with(threshold=partition.cut.threshold), rival, partition.members(rows)[1]


def _zero_redundant_columns(rows: Rows) -> Rows:
    """Their ridge would enter the determinant."""
    x = rows.sample.x * find_independent_robustly(rows)
    return Rows.from_sample(rows.sample.copy_with(x=x), rows.n_trimmed)


def _compute_bias_correction(distribution: Distribution, mass: Array) -> Any:
    """m / (m - 1), for the m rows of a sample that have this mass."""
    if not isinstance(distribution, Sample):
        return 1
    count = jax.lax.stop_gradient(mass * distribution.size)
    return count / jnp.maximum(count - 1, 1)
