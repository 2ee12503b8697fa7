"""The criterion of k-means: squared distance to the nearest centre."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiscrim._execution.blocks import choose_block_rows, sum_blocks
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin
from jaxdiscrim._numerics.kernels.segment_sums import GroupedRows, Sums, sum_groups
from jaxdiscrim._numerics.neighbors.nearest import find_nearest
from jaxdiscrim._trimming.criterion import Clusters, Criterion
from jaxdiscrim._trimming.partition import Changes
from jaxdiscrim._trimming.rows import Rows
from jaxdiscrim._trimming.univariate import MAX_EXACT_CLUSTERS, MAX_EXACT_ROWS, find_optimal_centers


class SphericalCriterion(Criterion):
    """Spherical clusters of equal variance."""

    can_revise = True

    def can_solve(self, rows: Rows, k: int) -> bool:
        is_small = rows.sample.n_rows <= MAX_EXACT_ROWS and k <= MAX_EXACT_CLUSTERS
        return is_small and rows.sample.n_features == 1

    def solve(self, rows: Rows, k: int, n_active: Int[Array, ""]) -> Float[Array, "k p"]:
        return find_optimal_centers(rows, k, n_active)

    def assign(self, clusters: Clusters, rows: Rows) -> PackedArgmin:
        return PackedArgmin.pack(
            *find_nearest(rows.points, clusters.centers), len(clusters.centers)
        )

    def update(
        self, clusters: Clusters, rows: Rows, labels: Int[Array, " n"], kept: Float[Array, " n"]
    ) -> Clusters:
        (k, p), x, origins = clusters.centers.shape, rows.sample.x, _choose_origins(clusters)

        def sum_block(block: tuple[Array, Array, Array], is_counted: Array) -> Sums:
            x, labels, kept = block
            return sum_groups(GroupedRows(x - rows.origin, labels, kept * is_counted, origins), k)

        if is_gpu():  # The GPU kernels have no large temporaries, so they need no blocks.
            local_sums = sum_groups(
                GroupedRows(x - rows.origin, labels, kept, origins, rows.columns), k
            )
        else:
            local_sums = sum_blocks(sum_block, (x, labels, kept), choose_block_rows(k + p))
        sizes, totals = rows.shards.sum(local_sums)
        means = totals / sizes[:, None] + (0 if origins is None else origins)
        return Clusters(jnp.where(sizes[:, None] > 0, means, clusters.centers), sizes)

    def revise(self, clusters: Clusters, rows: Rows, changes: Changes) -> Clusters:
        centers, origins = clusters.centers, _choose_origins(clusters)

        def sum_rows(x: Array, labels: Array, weights: Array) -> Sums:
            return sum_groups(GroupedRows(x, labels, weights, origins), len(centers))

        size_changes, totals = rows.shards.sum(changes.difference(rows, sum_rows))
        totals = totals - size_changes[:, None] * centers if origins is None else totals
        sizes = clusters.sizes + size_changes
        means = centers + totals / sizes[:, None]
        return Clusters(jnp.where(sizes[:, None] > 0, means, centers), sizes)


def _choose_origins(clusters: Clusters) -> Float[Array, "k p"] | None:
    """The origins of the cluster sums. In float32, sums far from zero lose too much precision."""
    return None if clusters.centers.dtype == jnp.float64 else clusters.centers
