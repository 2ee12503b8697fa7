"""The criterion of TCLUST: minus the log density of a normal cluster, with restricted scatters."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._execution.blocks import (
    choose_block_rows,
    map_blocks,
    materialize_array,
    sum_blocks,
)
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin
from jaxdiscrim._numerics.kernels.group_scatters import (
    Scatters,
    choose_scatter_strategy,
    sum_by_tiles,
)
from jaxdiscrim._numerics.kernels.monomials import Monomials
from jaxdiscrim._numerics.kernels.segment_sums import GroupedRows, sum_scatters
from jaxdiscrim._numerics.linalg.eigenvalue_constraints import replace_eigenvalues, restrict_ratio
from jaxdiscrim._numerics.linalg.factorizations import cholesky, eigh
from jaxdiscrim._numerics.neighbors.distances import compute_squared_distances, sum_squares
from jaxdiscrim._trimming.criterion import Clusters, Criterion
from jaxdiscrim._trimming.rows import Rows

_MAX_FUSED_CLUSTERS = 3  # With more, a minimum that is fused with the costs is not vectorised.


class Ellipsoids(Pytree):
    """The cluster shapes, in the form that the concentration loop uses.

    Attributes:
        scatters: The scatter matrices before the restriction.
        factors: F with F'F the inverse of the restricted scatter.
        log_volumes: Half the log determinant of the restricted scatter.
    """

    scatters: Float[Array, "k p p"]
    factors: Float[Array, "k p p"]
    log_volumes: Float[Array, " k"]


class EllipticalCriterion(Criterion):
    """Normal clusters, each with a covariance and a weight. See `TClust` for the settings.

    With equal weights the objective omits their constant, so it cannot increase with k.
    """

    is_quadratic = can_vary = True

    max_ratio: ArrayLike
    by_determinant: bool = static(default=False)
    equal_weights: bool = static(default=False)
    mixture: bool = static(default=False)

    def scale(self, objective: Float[Array, ""], size: ArrayLike) -> Float[Array, ""]:
        return jnp.asarray(size, objective.dtype)

    def estimate_row_seconds(self, k: int, p: int) -> float:
        return 1e-9 * (6 + 2 * k * p + k * p**2 / 15)

    def start(self, centers: Float[Array, "k p"]) -> Clusters:
        k, p = centers.shape
        squared_distances = compute_squared_distances(centers.T, centers)
        min_squared_distance = jnp.where(squared_distances > 0, squared_distances, jnp.inf).min()
        # The variance is small relative to the distances between centres, so that even a mixture
        # first assigns each row to the nearest centre.
        variance = jnp.where(min_squared_distance < jnp.inf, min_squared_distance / 100, 1)
        identity = jnp.broadcast_to(np.eye(p, dtype=centers.dtype), (k, p, p))
        log_volumes = jnp.full(k, p / 2 * jnp.log(variance))
        shapes = Ellipsoids(variance * identity, identity / jnp.sqrt(variance), log_volumes)
        return super().start(centers).copy_with(shapes=shapes)

    def vary(self, points: Float[Array, "k m p"], is_active: Bool[Array, " k"]) -> Clusters:
        means = points.mean(axis=1)
        offsets = points - means[:, None]
        centers = jnp.where(is_active[:, None], means, jnp.inf)
        return self._make_restricted_clusters(
            centers, is_active.astype(centers.dtype), offsets.mT @ offsets / points.shape[1]
        )

    def compute_separations(
        self: Criterion, clusters: Clusters, objective: Array, offsets: Float[Array, "k p m"]
    ) -> Float[Array, "k m"]:
        return ((clusters.shapes.factors @ offsets) ** 2).sum(axis=1)

    def assign(self, clusters: Clusters, rows: Rows) -> PackedArgmin:
        def assign_block(block: Array | Monomials) -> PackedArgmin:
            costs = self._compute_costs(clusters, block)
            if len(costs) > _MAX_FUSED_CLUSTERS and not is_gpu():
                costs = materialize_array(costs)
            assignments = PackedArgmin.from_costs(costs)
            if not self.mixture:
                return assignments
            min_costs = assignments.costs
            mixture_costs = min_costs - jnp.log(jnp.exp(min_costs - costs).mean(axis=0))
            return PackedArgmin.pack(mixture_costs, assignments.labels, len(costs))

        if rows.monomials is not None:
            return assign_block(rows.monomials)
        return map_blocks(
            assign_block, rows.columns, choose_cluster_block_rows(clusters.centers), axis=-1
        )

    def baseline(self, clusters: Clusters) -> Float[Array, ""]:
        return self._compute_penalties(clusters).min() - self.mixture * math.log(
            len(clusters.sizes)
        )

    def update(
        self, clusters: Clusters, rows: Rows, labels: Int[Array, " n"], kept: Float[Array, " n"]
    ) -> Clusters:
        centers, (k, p) = clusters.centers, clusters.centers.shape
        finite_centers = jnp.where(clusters.active[:, None], centers, 0)

        def weigh_members(block: Array | Monomials, labels: Array, weights: Array) -> Array:
            if not self.mixture:
                is_member = labels == np.arange(len(centers), dtype=labels.dtype)[:, None]
                return jnp.where(is_member, weights, 0)
            posteriors = jax.nn.softmax(-self._compute_costs(clusters, block), axis=0)
            return jnp.where(weights > 0, posteriors, 0) * weights  # A trimmed row may have NaN.

        def sum_block(block: tuple[Array, Array, Array], is_counted: Array) -> tuple[Array, ...]:
            members = jnp.where(is_counted, weigh_members(*block), 0)
            return sum_scatters(block[0], members, finite_centers)

        def sum_tiles(block: tuple[Array, Array, Array], is_counted: Array) -> Scatters:
            grouped = GroupedRows(
                block[0] - rows.origin, block[1], block[2] * is_counted, finite_centers
            )
            return sum_by_tiles(grouped, k, False)

        origins, size = centers, choose_cluster_block_rows(centers)
        if rows.monomials is not None:
            local_sums = rows.monomials.sum_moments(weigh_members(rows.monomials, labels, kept), p)
            origins = jnp.where(local_sums[0][:, None] > 0, 0, centers)
        elif not self.mixture and choose_scatter_strategy(len(labels), p, k) is sum_by_tiles:
            local_sums = sum_blocks(sum_tiles, (rows.sample.x, labels, kept), size)
        else:
            local_sums = sum_blocks(sum_block, (rows.columns, labels, kept), size, axis=-1)
        sizes, first_moments, second_moments = rows.shards.sum(local_sums)
        divisors = jnp.where(sizes > 0, sizes, 1)[:, None]
        shifts = first_moments / divisors
        scatters = second_moments / divisors[:, None] - shifts[:, :, None] * shifts[:, None]
        return self._make_restricted_clusters(origins + shifts, sizes, scatters)

    def covariances(self, clusters: Clusters) -> Float[Array, "k p p"]:
        """The restricted scatters, differentiable in the unrestricted ones."""
        scatters = clusters.shapes.scatters
        scales, eigen, variances, slopes = self._restrict_scatters(
            clusters.centers, clusters.sizes, scatters
        )
        scale_products = scales[:, None] * scales
        return scale_products * replace_eigenvalues(
            scatters / scale_products, eigen, variances, slopes
        )

    def recover_covariances(self, clusters: Clusters) -> Float[Array, "k p p"]:
        """The value of `covariances` for updated clusters, in a smaller program."""
        if self.by_determinant:
            return self.covariances(clusters)
        factors = clusters.shapes.factors  # Their rows are orthogonal.
        roots = factors / lax.square(factors).sum(axis=2, keepdims=True)
        products = roots.mT @ roots
        return (products + products.mT) / 2

    def _compute_penalties(self, clusters: Clusters) -> Float[Array, " k"]:
        """The cost of a row at each centre."""
        sizes, p = clusters.sizes, clusters.centers.shape[1]
        log_priors = 0 if self.equal_weights else jnp.log(sizes / sizes.sum())
        penalties = clusters.shapes.log_volumes + p / 2 * math.log(2 * math.pi) - log_priors
        return jnp.where(clusters.active & (sizes > 0), penalties, jnp.inf)

    def _compute_costs(
        self, clusters: Clusters, block: Float[Array, "p n"] | Monomials
    ) -> Float[Array, "k n"]:
        centers, factors = clusters.centers, clusters.shapes.factors
        if isinstance(block, Monomials):
            squares = abs(block.compute_squared_mahalanobis(centers, factors))
        else:
            factors = jnp.moveaxis(factors, 1, 0)
            squares = sum_squares(factors @ block - (factors * centers).sum(axis=2, keepdims=True))
        penalties = self._compute_penalties(clusters)
        costs = squares / 2 + (penalties - penalties.min())[:, None]
        return jnp.fmin(costs, jnp.inf)  # NaN, from a row or a centre at infinity, costs infinity.

    @jax.jit
    def _make_restricted_clusters(self, centers: Array, sizes: Array, scatters: Array) -> Clusters:
        # The barriers give every caller the same kernels, which XLA compiles once.
        centers, sizes, scatters = lax.optimization_barrier((centers, sizes, scatters))
        scales, (_, vectors), variances, _ = self._restrict_scatters(centers, sizes, scatters)
        factors = vectors.mT / scales / jnp.sqrt(variances)[:, :, None]
        log_volumes = jnp.log(variances).sum(axis=1) / 2 + jnp.log(scales).sum()
        factors, log_volumes = lax.optimization_barrier((factors, log_volumes))
        return Clusters(centers, sizes, Ellipsoids(scatters, factors, log_volumes))

    def _restrict_scatters(
        self, centers: Array, sizes: Array, scatters: Array
    ) -> tuple[Array, tuple[Array, Array], Array, Array]:
        """Column scales, and the scaled eigenpairs, restricted eigenvalues and their slopes."""
        p, float_info = centers.shape[1], jnp.finfo(centers.dtype)
        scales = jnp.ones(p, centers.dtype)
        # The determinant restriction is scale-invariant, so use scales that make `eigh` accurate.
        if self.by_determinant:
            pooled = jax.lax.stop_gradient(sizes @ jnp.diagonal(scatters, axis1=1, axis2=2))
            scales = jnp.sqrt(jnp.where(pooled > 0, pooled / sizes.sum(), 1))
        eigen = jax.vmap(eigh)(scatters / (scales[:, None] * scales))
        values = jnp.where(eigen[0] < 0, 0, eigen[0])
        extent = jnp.where(sizes[:, None] > 0, abs(centers) / scales, 0).max()
        floor = jnp.maximum((4 * float_info.eps * extent) ** 2, float_info.tiny**0.75)

        if not self.by_determinant:
            variances = restrict_ratio(values, sizes, self.max_ratio, floor)
            return (
                scales,
                eigen,
                variances,
                ((variances == values) & (self.max_ratio != 1)).astype(values.dtype),
            )
        min_eigenvalues = jnp.maximum(values[:, -1:] * float_info.eps ** (2 / 3), floor)
        clipped_values = jnp.where(values < min_eigenvalues, min_eigenvalues, values)
        volumes = jnp.exp(jnp.log(clipped_values).mean(axis=1, keepdims=True))
        unrestricted_volumes = volumes * (values / clipped_values).mean(axis=1, keepdims=True)
        volume_ratios = (
            restrict_ratio(unrestricted_volumes, sizes, self.max_ratio ** (1 / p), floor) / volumes
        )
        return (
            scales,
            eigen,
            volume_ratios * clipped_values,
            volume_ratios * (clipped_values == values),
        )


def restrict_scatters(
    criterion: EllipticalCriterion, centers: Array, sizes: Array, scatters: Float[Array, "k p p"]
) -> Float[Array, "k p p"]:
    """`criterion.covariances` of regular scatters, with second derivatives at tied eigenvalues."""
    if not criterion.by_determinant:
        restricted = criterion.covariances(
            Clusters(centers, sizes, Ellipsoids(scatters, sizes, sizes))
        )
        values = jax.vmap(eigh)(jax.lax.stop_gradient(scatters))[0]
        is_active = (values.max() > criterion.max_ratio * values.min()) | (criterion.max_ratio == 1)
        return jnp.where(is_active, restricted, scatters)
    diagonals = jax.vmap(cholesky)(scatters).diagonal(0, 1, 2)
    volumes = jnp.exp(2 * jnp.log(diagonals).mean(axis=1, keepdims=True))
    max_ratio = criterion.max_ratio ** (1 / centers.shape[1])
    return scatters * (restrict_ratio(volumes, sizes, max_ratio, 0 * sizes[0]) / volumes)[..., None]


def choose_cluster_block_rows(centers: Float[Array, "k p"]) -> int:
    """Choose how many rows to whiten at once, against every one of these centres."""
    return choose_block_rows(2 * centers.size)
