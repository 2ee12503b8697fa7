"""What the robust estimators of one location and scatter share: parameters, result and setup."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree, declare_per_row
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.typing import TableLike
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.cells import CellIntegrals, Cells
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import choose_block_rows, map_blocks
from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._fitting.fit import Fit, is_float32_sufficient
from jaxdiscrim._fitting.procedure import Procedure
from jaxdiscrim._numerics.kernels.gather import estimate_robust_center
from jaxdiscrim._numerics.kernels.segment_sums import compute_weighted_gram
from jaxdiscrim._numerics.linalg.whitening import find_independent_columns, has_variation
from jaxdiscrim._procedures.covariance.consistency import tabulate_chi_squared
from jaxdiscrim._rules.rules import QuadraticRule
from jaxdiscrim._trimming.criterion import Clusters
from jaxdiscrim._trimming.determinant import factor_precision
from jaxdiscrim._trimming.multistart.rival import Rival
from jaxdiscrim._trimming.rows import Rows

_MAX_FEATURES = 1000
_SCALE_ROW_COUNT = 255
_ANCHOR_COUNT = 9


def pack_symmetric(matrices: Float[Array, "... p p"]) -> Float[Array, "... q"]:
    """The lower triangles, which halve the number of estimating equations."""
    return matrices[..., *np.tril_indices(matrices.shape[-1])]


def unpack_symmetric(triangles: Float[Array, "... q"]) -> Float[Array, "... p p"]:
    rows, columns = np.indices((int((2 * triangles.shape[-1]) ** 0.5),) * 2)
    high, low = np.maximum(rows, columns), np.minimum(rows, columns)
    return triangles[..., high * (high + 1) // 2 + low]


class Estimate(Pytree):
    """A location, and a covariance stored as its lower triangle."""

    location: Float[Array, " p"]
    triangle: Float[Array, " q"]

    @classmethod
    def from_cluster(
        cls, cluster: Clusters, origin: Array, scales: Array, factor: ArrayLike = 1
    ) -> "Estimate":
        """Undo `standardize_rows`, and multiply the covariance by `factor`."""
        covariance = factor * cluster.shapes.scatters[0] * jnp.outer(scales, scales)
        return Estimate(origin + scales * cluster.centers[0], pack_symmetric(covariance))

    @property
    def covariance(self) -> Float[Array, "p p"]:
        return unpack_symmetric(self.triangle)

    @property
    def rank(self) -> Int[Array, ""]:
        return find_independent_columns(self.covariance, abs(self.location)).sum(dtype=jnp.int32)

    def make_cell(self, threshold: ArrayLike, kept: ArrayLike | None = None) -> Cells:
        """The ellipsoid of this squared Mahalanobis radius."""
        variances = lax.stop_gradient(self.covariance.diagonal())
        is_constant = ~has_variation(variances, abs(self.location))
        factor = factor_precision(self.covariance, is_constant * (abs(self.location) + 1))
        return Cells(self.location[None], factor[None], threshold=threshold, kept=kept)

    def compute_residuals(
        self, integrals: CellIntegrals, center: Float[Array, " p"], factor: ArrayLike
    ) -> "Estimate":
        """Zero if these are the mean and `factor` times the covariance of a cell about `center`."""
        mass, shift = integrals.mass[0], self.location - center
        scatter = integrals.second[0] - mass * jnp.outer(shift, shift)
        return Estimate(
            integrals.first[0] - mass * shift,
            factor * pack_symmetric(scatter) - mass * self.triangle,
        )


class ScatterFit(Fit):
    """The result of `MCD.fit` or `SEstimator.fit`.

    Attributes:
        location: The centre.
        covariance: The scatter, scaled to estimate the covariance of normal data.
        rank: The number of directions in which the rows that count vary.
        cutoff: The distance that 2.5% of normal rows exceed.
        distances: The robust Mahalanobis distance of each row. None for a population.
        outliers: Whether each distance exceeds `cutoff`. None for a population.
        converged: Whether the iterations stopped before their limit.
        rival: A competing optimum, if `rival.exists`. None for a population.
    """

    rule: QuadraticRule
    location: Float[Array, " p"]
    covariance: Float[Array, "p p"]
    rank: Int[Array, ""]
    cutoff: Float[Array, ""]
    distances: Float[Array, " n"] | None = declare_per_row()
    outliers: Bool[Array, " n"] | None = declare_per_row()
    _: dataclasses.KW_ONLY
    converged: Bool[ArrayLike, ""] = np.True_
    rival: Rival | None = None

    def compute_distances(self, x: TableLike) -> Float[Array, " n"]:
        """Compute the robust Mahalanobis distance of new rows.

        Args:
            x: The rows, shape (n, p). A frame's columns are matched by name.

        Returns:
            The distances, which are not squared.
        """
        return self.rule.map_rows(compute_distances, x, self.rule.anonymous())

    def predict(self, x: TableLike) -> Int[Array, " n"]:
        """Flag the outliers among new rows.

        Args:
            x: The rows, shape (n, p). A frame's columns are matched by name.

        Returns:
            The label -1 for a row beyond `cutoff`, and otherwise 0.
        """
        return self.rule.map_rows(_label_rows, x, self.rule.anonymous(), self.cutoff)

    def has_converged(self) -> Bool[ArrayLike, ""]:
        return self.converged

    def get_row_labels(self) -> Int[Array, " n"] | None:
        return None if self.outliers is None else -self.outliers.astype(np.int32)

    def is_resolved(self, sample: Sample) -> Bool[Array, ""]:
        spreads = jnp.sqrt(abs(self.covariance.diagonal()))
        return is_float32_sufficient(spreads, self.location, spreads.max())

    def caveats(self) -> list[str]:
        notes = {
            "The fit stopped at its iteration limit before it converged.": not self.converged,
            f"The covariance has rank {self.rank} of {len(self.location)}: most rows lie in a "
            "hyperplane, and all others are outliers. Drop constant, redundant and mostly tied "
            "columns.": self.rank < len(self.location),
        }
        return [note for note, applies in notes.items() if applies]

    def summary(self) -> str:
        title = f"Robust location and scatter: {len(self.location)} columns"
        if self.outliers is not None:
            title += f", {np.sum(self.outliers)} outliers beyond a distance of {self.cutoff:.4g}"
        rows = [["location", *self.location], ["deviation", *np.diag(self.covariance) ** 0.5]]
        lines = [title, format_table(["", *self.columns], rows)]
        if self.rival is not None and self.rival.exists:
            lines += [
                self.rival.describe(),
                format_table(self.columns, self.rival.centers.tolist()),
            ]
        return "\n".join(lines)


class ScatterEstimator(Procedure[ScatterFit]):
    """A robust estimator of one location and scatter, whose parameters extend `Estimate`."""

    shardable = True

    def prepare(self, distribution: Distribution) -> Self:
        name, p = type(self).__name__, distribution.n_features
        if p > _MAX_FEATURES:
            raise ValueError(f"{name} takes at most {_MAX_FEATURES} columns, got {p}.")
        size = distribution.size if isinstance(distribution, Sample) else np.inf
        if is_concrete(size) and size < count_required_rows(p):
            raise ValueError(
                f"{name} needs at least {count_required_rows(p)} rows for {p} columns, got "
                f"n_samples = {size:g} (p > n - 2); drop columns, or add rows."
            )
        return self

    def estimate_cpu_seconds(self, n_rows: int, n_features: int, n_classes: int) -> float:
        return 40 * super().estimate_cpu_seconds(n_rows, n_features, n_classes)

    def rule(self, params: Estimate) -> QuadraticRule:
        cell = params.make_cell(np.inf)
        factors: Any = cell.factors
        return QuadraticRule(cell.centers, factors, jnp.zeros(1, cell.centers.dtype))

    def report(self, params: Estimate, distribution: Distribution) -> ScatterFit:
        rule, rank, distances = self.rule(params), params.rank, None
        cutoff = jnp.sqrt(tabulate_chi_squared(rule.n_features, rule.centers.dtype)[1][rank])
        if isinstance(distribution, Sample):
            distances = compute_distances(rule, distribution.x)
        outliers = None if distances is None else distances > cutoff
        fields = params.location, params.covariance, rank, cutoff, distances, outliers
        return ScatterFit(params, rule, *fields)


def count_required_rows(n_features: int) -> int:
    return n_features + 2


def standardize_rows(sample: Sample, n_trimmed: Array) -> tuple[Rows, Array, Array]:
    """The rows minus their median, over typical nonzero deviations; the median; and those."""
    origin = sample.center()
    positions = (np.arange(_SCALE_ROW_COUNT, dtype=origin.dtype) + 0.5) / _SCALE_ROW_COUNT
    deviations = abs(Rows.from_sample(sample, n_trimmed, origin).draw(positions))
    is_varying = has_variation(deviations**2, abs(origin))
    # The mean logarithm resists extreme cells. The search does not depend on these scales much.
    logs = jnp.log(jnp.where(is_varying, deviations, 1)).sum(axis=0)
    counts = is_varying.sum(axis=0)
    medians = estimate_robust_center(deviations, None, Shards(), _SCALE_ROW_COUNT)
    fallbacks = jnp.where(counts > 0, jnp.exp(logs / jnp.maximum(counts, 1)), abs(origin) + 1)
    scales = lax.stop_gradient(
        jnp.where(has_variation(medians**2, abs(origin)), medians, fallbacks)
    )
    limit = float(jnp.finfo(origin.dtype).max) ** 0.45  # So that squares stay finite.
    x = jnp.clip((sample.x - origin) / scales, -limit, limit)
    return Rows.from_sample(sample.copy_with(x=x), n_trimmed), origin, scales


def find_independent_robustly(rows: Rows) -> Bool[Array, " p"]:
    """`find_independent_columns` of standardised rows, normalised so that none dominates."""
    candidates = rows.draw(jnp.linspace(0.01, 0.99, _ANCHOR_COUNT, dtype=rows.origin.dtype))
    anchor = candidates[abs(candidates).max(axis=1).argmin()]

    def sum_directions(x: Array, _: Array, weights: Array) -> Array:
        offsets = x - anchor
        return compute_weighted_gram(offsets, weights / (1 + (offsets**2).sum(axis=1)))

    return find_independent_columns(rows.sample.average(sum_directions), 0 * anchor)


def compute_distances(rule: QuadraticRule, x: Float[Array, "n p"]) -> Float[Array, " n"]:
    def measure_block(block: Array) -> Array:
        squares = -2 * rule.score_rows(block)[:, 0]
        squares = jnp.where(jnp.isnan(rule.centers.sum()), squares, jnp.fmin(squares, jnp.inf))
        is_regular = (squares > 0) & (squares < jnp.inf)
        return jnp.where(is_regular, jnp.sqrt(jnp.where(is_regular, squares, 1)), abs(squares))

    return map_blocks(measure_block, x, choose_block_rows(2 * rule.n_features))


def _label_rows(rule: QuadraticRule, cutoff: Array, x: Float[Array, "n p"]) -> Int[Array, " n"]:
    return jnp.where(compute_distances(rule, x) <= cutoff, 0, -1).astype(jnp.int32)
