"""The criterion of the minimum covariance determinant: one normal cluster with a free scatter."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxdiscrim._execution.blocks import map_blocks, materialize_array, sum_blocks
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin
from jaxdiscrim._numerics.kernels.segment_sums import sum_scatters
from jaxdiscrim._numerics.linalg.factorizations import cholesky, invert_lower
from jaxdiscrim._numerics.neighbors.distances import compute_squared_mahalanobis
from jaxdiscrim._numerics.probability.hash_random import draw_uniforms
from jaxdiscrim._trimming.criterion import Clusters, Criterion
from jaxdiscrim._trimming.elliptical import (
    Ellipsoids,
    EllipticalCriterion,
    choose_cluster_block_rows,
)
from jaxdiscrim._trimming.rows import Rows

_MIN_MOVE_SHARE = 0.05


class DeterminantCriterion(Criterion):
    """Half the squared Mahalanobis distance plus half the log determinant, of standardised rows."""

    is_quadratic = can_propose = True
    compute_separations = EllipticalCriterion.compute_separations

    def scale(self, objective: Float[Array, ""], size: ArrayLike) -> Float[Array, ""]:
        return jnp.asarray(size, objective.dtype)

    def start(self, centers: Float[Array, "1 p"]) -> Clusters:
        return make_cluster(centers[0], jnp.eye(centers.shape[1], dtype=centers.dtype))

    def propose(
        self, rows: Rows, best: Clusters | None, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Clusters:
        """Fit p + 1 random rows, or start round at one; or move `best` towards such a fit."""
        p, dtype = len(rows.columns), rows.columns.dtype
        uniforms = materialize_array(draw_uniforms(key, index + 8, (p + 2,), dtype))
        points = rows.draw(uniforms[1:])
        offsets = points - (mean := points.mean(axis=0))
        # Round starts find a compact group, which p + 1 rows rarely share. The first is central.
        center, scatter = points[0] * (index > 0), jnp.asarray(np.eye(p, dtype=dtype))
        share = (index % 2).astype(dtype)
        if best is not None:
            center, scatter = best.centers[0], best.shapes.scatters[0]
            share = jnp.exp(uniforms[0] * math.log(_MIN_MOVE_SHARE))
        own_scatter = jnp.where(share > 0, offsets.T @ offsets / p, 0)
        return make_cluster(
            center + share * (mean - center), scatter + share * (own_scatter - scatter)
        )

    def assign(self, clusters: Clusters, rows: Rows) -> PackedArgmin:
        costs = compute_cluster_distances(clusters, rows) / 2
        return PackedArgmin.pack(costs, jnp.zeros(len(costs), jnp.int32), 1)

    def baseline(self, clusters: Clusters) -> Float[Array, ""]:
        return clusters.shapes.log_volumes[0]

    def update(
        self, clusters: Clusters, rows: Rows, labels: Int[Array, " n"], kept: Float[Array, " n"]
    ) -> Clusters:
        return fit_weighted_rows(clusters, rows, kept)


def compute_cluster_distances(cluster: Clusters, rows: Rows) -> Float[Array, " n"]:
    """The squared Mahalanobis distance of each row, which is infinite where it overflows."""

    if rows.monomials is not None:
        squares = rows.monomials.compute_squared_mahalanobis(
            cluster.centers, cluster.shapes.factors
        )
        return jnp.fmin(abs(squares[0]), jnp.inf)

    def measure_block(columns: Array) -> Array:
        squares = compute_squared_mahalanobis(columns, cluster.centers, cluster.shapes.factors)
        return jnp.fmin(squares[0], jnp.inf)

    return map_blocks(measure_block, rows.columns, choose_cluster_block_rows(cluster.centers), -1)


def fit_weighted_rows(cluster: Clusters, rows: Rows, weights: Float[Array, " n"]) -> Clusters:
    """The weighted mean and covariance, from moments about the centre of `cluster`."""

    def sum_block(block: tuple[Array, Array], is_counted: Array) -> tuple[Array, ...]:
        return sum_scatters(block[0], (block[1] * is_counted)[None], cluster.centers)

    if rows.monomials is None:
        origin, block_rows = cluster.centers[0], choose_cluster_block_rows(cluster.centers)
        sums = sum_blocks(sum_block, (rows.columns, weights), block_rows, axis=-1)
    else:
        origin = jnp.zeros_like(cluster.centers[0])
        sums = rows.monomials.sum_moments(weights[None], len(rows.columns))
    (size,), (first,), (second,) = rows.shards.sum(sums)
    shift = first / size
    return make_cluster(origin + shift, second / size - jnp.outer(shift, shift), size)


@jax.jit
def make_cluster(
    center: Float[Array, " p"], scatter: Float[Array, "p p"], size: ArrayLike = 1
) -> Clusters:
    # The barriers give every caller the same kernels, which XLA compiles once.
    scatter = jax.lax.optimization_barrier(scatter)
    factor = jax.lax.optimization_barrier(factor_precision(scatter, 1))
    shapes = Ellipsoids(scatter[None], factor[None], -jnp.log(_get_diagonal(factor)).sum()[None])
    return Clusters(center[None], jnp.full(1, size, center.dtype), shapes)


def factor_precision(scatter: Float[Array, "p p"], scales: ArrayLike) -> Float[Array, "p p"]:
    """The inverse Cholesky factor, after a ridge that makes a singular scatter just invertible.

    `scales` are the typical deviations of the columns, which set the ridge of a constant one.
    """
    ridge = float(jnp.finfo(scatter.dtype).eps) ** 0.7
    diagonal = ridge * (abs(_get_diagonal(scatter)) + ridge * jnp.square(scales))
    return invert_lower(cholesky(scatter + diagonal * np.eye(len(scatter), dtype=scatter.dtype)))


def _get_diagonal(matrix: Float[Array, "p p"]) -> Float[Array, " p"]:
    """As a strided slice, which XLA fuses with its consumer, unlike the gather of `diagonal`."""
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))
