"""Trimmed k-means (Cuesta-Albertos, Gordaliza and Matrán, 1997)."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import Pytree, declare_per_cluster, static
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._core.tracing import get_array_module, is_concrete, is_eager
from jaxdiscrim._data.typing import TableLike
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.qmc_samples import generate_qmc_sample
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.custom_jvp import attach_surrogate_derivatives
from jaxdiscrim._fitting.procedure import QMC_SAMPLE_SIZE, solve_qmc_sample
from jaxdiscrim._numerics.neighbors.nearest import find_nearest_center
from jaxdiscrim._numerics.neighbors.observed import find_nearest_observed, weigh_observed_cells
from jaxdiscrim._procedures.clustering.base import TrimmingProcedure
from jaxdiscrim._procedures.clustering.fit import ClusterFit
from jaxdiscrim._procedures.clustering.population_search import (
    enumerate_starts,
    find_best_solution,
    find_class_order,
)
from jaxdiscrim._rules.rules import NearestCenterRule
from jaxdiscrim._trimming.criterion import Criterion
from jaxdiscrim._trimming.incomplete import (
    IncompleteRows,
    ObservedSphericalCriterion,
    sum_observed_offsets,
)
from jaxdiscrim._trimming.row_counts import (
    average_on_threshold,
    find_untrimmed_rows,
    is_on_threshold,
    trim_rows,
)
from jaxdiscrim._trimming.rows import Rows
from jaxdiscrim._trimming.spherical import SphericalCriterion

_QMC_VARIANT_COUNT = 4


class TrimmedKMeansParams(Pytree):
    """The parameters of trimmed k-means. With nothing trimmed, `radius` is a finite placeholder."""

    centers: Float[Array, "k p"] = declare_per_cluster()
    radius: Float[Array, ""]


class TrimmedKMeansFit(ClusterFit):
    """The result of `TrimmedKMeans.fit`.

    Attributes:
        inertia: The sum of squared distances from the kept rows to their centres. For a
            population, its limit divided by the number of rows.
        radius: The distance of the farthest kept row. Infinite if nothing is trimmed.
        unobserved_column: The index of the first column that is missing in every kept row of some
            cluster, or -1. None if no cell was missing.
    """

    inertia: Float[Array, ""]
    radius: Float[Array, ""]
    unobserved_column: Int[Array, ""] | None = dataclasses.field(default=None, kw_only=True)

    def predict(self, x: TableLike) -> Int[Array, " n"]:
        """Assign each row to its nearest centre, or trim it.

        Args:
            x: The rows, shape (n, p). A frame's columns are matched by name.

        Returns:
            The cluster index of each row, or -1 if its distance exceeds `radius`. `rule.predict`
            always returns a cluster.
        """
        radius = get_array_module(self.radius).asarray(self.radius)
        marginalizes = self.rule.missing == "marginalize"
        if is_eager() and radius == np.inf and not marginalizes:
            return self.rule.map_rows(_predict_untrimmed, x, self.centers)
        # A tolerance of a few ULPs keeps the row that defines the radius.
        padded_radius = radius * (1 + 4 * jnp.finfo(radius.dtype).eps)
        return self.rule.map_rows(_predict_trimmed, x, self.rule.anonymous(), padded_radius)

    def compute_row_costs(self, x: Float[Array, "n p"]) -> tuple[Float[Array, " n"], Any]:
        return _find_nearest(self.rule.missing, x, self.centers)[0], 0

    def caveats(self) -> list[str]:
        if self.unobserved_column is None or self.unobserved_column < 0:
            return super().caveats()
        caveat = (
            f"Some cluster has no observed cell in column {self.columns[self.unobserved_column]!r}"
            ", so that coordinate of its centre is arbitrary; drop the column."
        )
        return [*super().caveats(), caveat]

    def scale_sums(self, factor: Any) -> Self:
        return self.copy_with(inertia=self.inertia * factor)

    def is_resolved(self, sample: Sample) -> Bool[Array, ""]:
        return self.is_spread_resolved(jnp.sqrt(self.inertia / self.sizes.sum()), sample)

    def summary(self) -> str:
        return (
            f"Trimmed k-means: {len(self.sizes)} clusters, {self.n_trimmed:.6g} trimmed, "
            f"inertia {self.inertia:.6g}, radius {self.radius:.6g}\n{self.table()}"
        )


class TrimmedKMeans(TrimmingProcedure[TrimmedKMeansFit]):
    """The k centres with the least sum of squares over all rows but the floor(n alpha) farthest.

    `jax.grad` of a fit to data holds the assignments fixed. That is not the influence function,
    which also moves the boundaries: use `influence` or `empirical_influence` for that.

    Args:
        n_clusters: The number of centres, k.
        alpha: The fraction of the weight to trim, 0.05 by default. Zero gives k-means.
        n_trimmed: The number of rows to trim, instead of `alpha`.
        n_init: The number of starts. The first are seeded independently, and the rest perturb the
            best solution so far. The default is 68 at k = 2 and 292 at k = 10, and decreases
            again above k = 15. For one column, up to 128 rows and k up to 8, the first start is
            the global optimum, and the default is 40.
        max_iter: The maximum number of iterations per start.
        tol: A start that has not converged after 20 iterations stops when the relative decrease
            of the objective in an iteration is less than `tol`.
        init: Initial centres, shape (k, p), instead of a search.
        missing: "raise" for a missing value; "drop" to fit the complete rows; or "marginalize"
            for distances over the observed columns of each row, scaled up to all p columns.

    Example:
        >>> import jaxdiscrim as jd
        >>> fit = jd.TrimmedKMeans(2, alpha=0.1).fit([1, 2, 2, 3, 11, 12, 12, 12, 13, 100])
        >>> fit.centers.ravel().tolist(), fit.labels.tolist()
        ([2.0, 12.0], [0, 0, 0, 0, 1, 1, 1, 1, 1, -1])
    """

    can_marginalize = True

    # Whether alpha is known to be zero on a model, whose cells then have closed forms.
    is_untrimmed: bool = static(default=False, init=False, repr=False)

    def prepare(self, distribution: Distribution) -> Self:
        is_population = not isinstance(distribution, Sample)
        is_untrimmed = is_population and is_concrete(self.alpha) and np.all(self.alpha == 0)
        return super().prepare(distribution).copy_with(is_untrimmed=bool(is_untrimmed))

    @property
    def criterion(self) -> SphericalCriterion:
        return SphericalCriterion()

    def prepare_search(self, sample: Sample, origin: Float[Array, " p"]) -> tuple[Criterion, Rows]:
        if not sample.has_missing:
            return super().prepare_search(sample, origin)
        return ObservedSphericalCriterion(), IncompleteRows.from_sample(
            sample, self.n_trimmed, origin
        )

    def rule(self, params: TrimmedKMeansParams) -> NearestCenterRule:
        return NearestCenterRule(params.centers)

    def equations(
        self, params: TrimmedKMeansParams, distribution: Distribution
    ) -> TrimmedKMeansParams:
        if isinstance(distribution, Sample) and distribution.has_missing:
            raise ValueError(
                'TrimmedKMeans has no estimating equations for missing="marginalize"; use '
                '`bootstrap`, or missing="drop".'
            )
        cells = distribution.trimmed_moments(
            params.centers, self._get_radius(params), 1 - self.alpha
        )
        excess_mass = cells.mass.sum() - (1 - self.alpha)
        return TrimmedKMeansParams(
            cells.first, jnp.where(self._trims, excess_mass, params.radius - 1)
        )

    def approximate(self, model: Distribution) -> TrimmedKMeansParams:
        def solve_variant(variant: Array) -> Array:
            return solve_qmc_sample(
                self, generate_qmc_sample(model, QMC_SAMPLE_SIZE, variant, _QMC_VARIANT_COUNT)
            ).centers

        starts = enumerate_starts(model, self.n_clusters) if self.init is None else self.init[None]
        if starts is None:
            # Different samples favour different near-tied optima; exact integrals then rank them.
            starts = jax.lax.map(solve_variant, jnp.arange(_QMC_VARIANT_COUNT))
        centers, radius = find_best_solution(
            starts, model, None if self.is_untrimmed else self.alpha
        )
        centers = centers[find_class_order(centers, model)] if self.init is None else centers
        return TrimmedKMeansParams(centers, jnp.where(self._trims, radius, 1))

    def report(self, params: TrimmedKMeansParams, distribution: Distribution) -> TrimmedKMeansFit:
        radius = self._get_radius(params)
        cells = distribution.trimmed_moments(params.centers, radius, 1 - self.alpha)
        size = distribution.size if isinstance(distribution, Sample) else 1
        return TrimmedKMeansFit(
            params,
            self.rule(params),
            centers=params.centers,
            **self.count_cells(cells.mass, size),
            inertia=size * cells.inertia.sum(),
            radius=jnp.asarray(radius, params.centers.dtype),
        )

    def solve(self, sample: Sample, key: PRNGKeyArray) -> TrimmedKMeansParams:
        return TrimmedKMeans.fit_sample(self, sample, key).params

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> TrimmedKMeansFit:
        run, origin, rival = self.find_centered(sample, key)
        centers = run.clusters.centers + origin
        costs, labels = _find_nearest(self.missing, jax.lax.stop_gradient(sample.x), centers)
        kept_weights, threshold, fields = trim_rows(costs, labels, sample, self.n_trimmed, run)
        inertia = sample.shards.sum(jnp.where(kept_weights > 0, kept_weights * costs, 0).sum())
        radius = jnp.where(self._trims, jnp.sqrt(threshold), 1)
        params, inertia = attach_surrogate_derivatives(
            _fit_to_assignments,
            (TrimmedKMeansParams(centers, radius), inertia),
            sample,
            centers,
            labels,
            kept_weights,
            find_untrimmed_rows(fields, costs),
            is_on_threshold(costs, threshold),
        )
        unobserved_column = None
        if sample.has_missing:
            sizes, cell_weights, _ = sum_observed_offsets(sample, centers, labels, kept_weights)
            is_unobserved = ((cell_weights == 0) & (sizes > 0)[:, None]).any(axis=0)
            unobserved_column = jnp.where(is_unobserved.any(), is_unobserved.argmax(), -1)
        return TrimmedKMeansFit(
            params,
            self.rule(params),
            centers=params.centers,
            **fields,
            rival=rival,
            unobserved_column=unobserved_column,
            inertia=inertia,
            radius=self._get_radius(params),
            status=find_first_failure((jnp.isfinite(inertia), Status.OVERFLOW)),
        )

    @property
    def _trims(self) -> Bool[Array, ""]:
        return jnp.asarray(self.alpha) > 0

    def _get_radius(self, params: TrimmedKMeansParams) -> Any:
        return np.inf if self.is_untrimmed else jnp.where(self._trims, params.radius, jnp.inf)


def _fit_to_assignments(
    sample: Sample,
    centers: Float[Array, "k p"],
    labels: Int[Array, " n"],
    kept_weights: Float[Array, " n"],
    is_untrimmed: Bool[Array, " n"],
    is_at_threshold: Bool[Array, " n"],
) -> tuple[TrimmedKMeansParams, Float[Array, ""]]:
    """The parameters and inertia as smooth functions of the data, with the assignments fixed."""
    sum_shards, kept_weights = sample.shards.sum, kept_weights * is_untrimmed
    member_weights = (
        jax.nn.one_hot(labels, len(centers), dtype=kept_weights.dtype, axis=0) * kept_weights
    )
    cell_weights = weigh_observed_cells(sample.x if sample.has_missing else sample.x[:, :1])
    sizes = sum_shards(member_weights @ cell_weights)
    offsets = jnp.where(is_untrimmed[:, None] & (cell_weights > 0), sample.x - centers[labels], 0)
    shifts = sum_shards(member_weights @ (cell_weights * offsets)) / jnp.where(sizes > 0, sizes, 1)
    costs = (cell_weights * (offsets - shifts[labels]) ** 2).sum(axis=1)
    squared_radius = average_on_threshold(costs, kept_weights, is_at_threshold, sample)
    radius = jnp.sqrt(jnp.where(squared_radius > 0, squared_radius, 1))
    return TrimmedKMeansParams(centers + shifts, radius), sum_shards(kept_weights @ costs)


def _find_nearest(
    missing: str, x: Float[Array, "n p"], centers: Float[Array, "k p"]
) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
    return (find_nearest_observed if missing == "marginalize" else find_nearest_center)(x, centers)


def _predict_trimmed(
    rule: NearestCenterRule, radius: Array, x: Float[Array, "n p"]
) -> Int[Array, " n"]:
    costs, labels = _find_nearest(rule.missing, x, rule.centers)
    return jnp.where(jnp.sqrt(costs) <= radius, labels, -1)


def _predict_untrimmed(centers: Float[Array, "k p"], x: Float[Array, "n p"]) -> Int[Array, " n"]:
    """Label validated rows without computing their distances, which halves the work."""
    return find_nearest_center(x, centers)[1]
