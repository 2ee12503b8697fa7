"""Outlier-resistant seeding of initial centres."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._numerics.kernels.gather import find_rows_at, take_clipped
from jaxdiscrim._numerics.kernels.selection import find_threshold
from jaxdiscrim._numerics.neighbors.distances import compute_squared_distances

_MAX_RANKED_ROWS = 96  # Beyond this, comparing all pairs for each start and centre is slow.


def count_seed_candidates(n_clusters: int) -> int:
    """The number of candidate rows evaluated for each centre."""
    return 2 + int(math.log(n_clusters))


def seed_centers(
    columns: Float[Array, "p m"], n_trimmed: Array, uniforms: Float[Array, "k trials"]
) -> tuple[Float[Array, "k p"], Float[Array, ""]]:
    """Greedy k-means++ with every cost capped at the trimming threshold.

    Plain k-means++ draws rows by squared distance, which favours outliers. With the cap an
    outlier is no more probable than the farthest kept row, and the greedy step prefers any row
    that has neighbours.

    Returns:
        The centres, and the trimming threshold before the last was added.
    """
    n_rows = columns.shape[1]
    max_cost = jnp.finfo(columns.dtype).max / (2 * n_rows)

    def add_center(
        state: tuple[Array, Array], positions: Array
    ) -> tuple[tuple[Array, Array], Array]:
        costs, cap = state
        cap = find_threshold(
            costs, None, n_trimmed, Shards(), cap, is_repeated=n_rows > _MAX_RANKED_ROWS
        ).threshold
        capped = jnp.minimum(costs, cap)
        candidates = take_clipped(columns.T, find_rows_at(positions, capped, n_rows, Shards()))
        distances = compute_squared_distances(columns, candidates)
        best_index = lax.argmin(jnp.minimum(distances, capped).sum(axis=1), 0, np.int32)
        costs = jnp.minimum(costs, lax.select_n(best_index, *distances))
        return (costs, cap), lax.select_n(best_index, *candidates)

    initial = jnp.full(n_rows, max_cost, columns.dtype), jnp.full((), max_cost, columns.dtype)
    (_, cap), centers = lax.scan(add_center, initial, uniforms)
    return centers, cap
