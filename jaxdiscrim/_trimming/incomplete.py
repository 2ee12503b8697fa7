"""The criterion of k-means for rows with missing cells, by distances over the observed columns."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import choose_block_rows, sum_blocks
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin
from jaxdiscrim._numerics.neighbors.nearest import Points
from jaxdiscrim._numerics.neighbors.observed import find_nearest_observed, weigh_observed_cells
from jaxdiscrim._trimming.criterion import Clusters, Criterion
from jaxdiscrim._trimming.rows import Rows


class IncompleteRows(Rows):
    """Rows whose `sample` holds NaN. In a candidate centre, the origin replaces a missing cell."""

    @classmethod
    def from_sample(
        cls, sample: Sample, n_trimmed: Array, origin: Float[Array, " p"] | None = None
    ) -> Self:
        origin = jnp.zeros(sample.n_features, sample.x.dtype) if origin is None else origin
        filled = jnp.where(jnp.isnan(sample.x), origin, sample.x)
        return cls(sample, origin, Points.center(filled, origin), n_trimmed)

    def take(self, indices: Int[Array, " m"]) -> Float[Array, "m p"]:
        return jnp.nan_to_num(super().take(indices))

    def subsample(self, positions: Float[Array, " m"]) -> Rows:
        rows = Rows(**vars(self)).subsample(positions)
        return self.from_sample(rows.sample, rows.n_trimmed)


class ObservedSphericalCriterion(Criterion):
    """Spherical clusters. A row costs p times its mean squared difference in the observed cells."""

    def assign(self, clusters: Clusters, rows: Rows) -> PackedArgmin:
        nearest = find_nearest_observed(rows.sample.x - rows.origin, clusters.centers)
        return PackedArgmin.pack(*nearest, len(clusters.centers))

    def update(
        self, clusters: Clusters, rows: Rows, labels: Int[Array, " n"], kept: Float[Array, " n"]
    ) -> Clusters:
        sizes, cell_weights, totals = sum_observed_offsets(
            rows.sample.copy_with(x=rows.sample.x - rows.origin), clusters.centers, labels, kept
        )
        return Clusters(
            clusters.centers + totals / jnp.where(cell_weights > 0, cell_weights, 1), sizes
        )

    def estimate_row_seconds(self, k: int, p: int) -> float:
        return 1e-9 * (6 + 4 * p + k * p)


def sum_observed_offsets(
    sample: Sample, centers: Float[Array, "k p"], labels: Int[Array, " n"], kept: Float[Array, " n"]
) -> tuple[Float[Array, " k"], Float[Array, "k p"], Float[Array, "k p"]]:
    """Per cluster, the weight of the rows and of the cells, and the weighted sum of offsets."""
    k, p = centers.shape

    def sum_block(block: tuple[Array, Array, Array], is_counted: Array) -> tuple[Array, ...]:
        x, labels, kept = block
        memberships = jax.nn.one_hot(labels, k, dtype=x.dtype, axis=0) * kept * is_counted
        cell_weights = weigh_observed_cells(x)
        offsets = jnp.where((cell_weights > 0) & (kept > 0)[:, None], x - centers[labels], 0)
        return (
            memberships.sum(axis=1),
            memberships @ cell_weights,
            memberships @ (cell_weights * offsets),
        )

    rows = sample.x, labels, kept
    return sample.shards.sum(sum_blocks(sum_block, rows, choose_block_rows(k + 2 * p)))
