"""New starts made from the best clusters so far."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._numerics.kernels.gather import find_rows_at, take_clipped, take_rows
from jaxdiscrim._numerics.neighbors.distances import compute_squared_distances, sum_squares
from jaxdiscrim._numerics.probability.hash_random import draw_uniforms
from jaxdiscrim._trimming.concentration import Run
from jaxdiscrim._trimming.criterion import Clusters, Criterion
from jaxdiscrim._trimming.rows import Rows

CANDIDATE_COUNT = 32


class RelocationCandidates(Pytree):
    """Candidate positions for a new centre, and the cost of removing each current one.

    Attributes:
        points: Rows drawn in proportion to their cost, capped at the trimming threshold.
        owners: The cluster of each point.
        gains: Proportional to the decrease in the objective from a new centre at each point.
        losses: The increase in the objective from removing each cluster.
    """

    points: Float[Array, "m p"]
    owners: Int[Array, " m"]
    gains: Float[Array, " m"]
    losses: Float[Array, " k"]


def draw_move_uniforms(
    key: PRNGKeyArray, move_index: Int[Array, ""], k: int, dtype: np.dtype
) -> Float[Array, " u"]:
    """The random numbers of one move. The last one is for `find_relocation_candidates`."""
    return materialize_array(
        draw_uniforms(key, move_index + 8, (2 * k + CANDIDATE_COUNT + 2,), dtype)
    )


def find_relocation_candidates(
    criterion: Criterion, rows: Rows, best: Run, uniforms: Float[Array, " u"]
) -> RelocationCandidates:
    """Draw from all the rows, so that a cluster too small for any subsample is still found."""
    clusters, offset = best.clusters, uniforms[-1]
    assignments = materialize_array(criterion.assign(materialize_array(clusters), rows))
    cap = jnp.minimum(best.threshold, jnp.finfo(offset.dtype).max / (2 * rows.sample.size))
    mass = jnp.minimum(assignments.costs, cap) * rows.sample.row_weights
    positions = (jnp.arange(CANDIDATE_COUNT, dtype=offset.dtype) + offset) / CANDIDATE_COUNT
    drawn_indices = find_rows_at(positions, mass, rows.sample.n_rows, rows.shards)
    points = rows.take(drawn_indices)
    point_assignments = take_rows(assignments, drawn_indices, rows.shards)
    labels, costs = point_assignments.labels, point_assignments.costs

    # The draw already weights each point by its cost, so only the saved fraction is summed.
    capped_distances = sum_squares((points - take_clipped(clusters.centers, labels)).T) * jnp.fmin(
        cap / costs, 1
    )
    gains = jnp.fmax(1 - compute_squared_distances(points.T, points) / capped_distances, 0).sum(
        axis=1
    )

    sizes = clusters.sizes
    ward_weights = sizes[:, None] * sizes / (sizes[:, None] + sizes)
    ward_costs = ward_weights * compute_squared_distances(clusters.centers.T, clusters.centers)
    is_merge_target = ~np.eye(len(sizes), dtype=bool) & (sizes > 0)
    losses = jnp.where(is_merge_target, ward_costs, jnp.inf).min(axis=1)
    return RelocationCandidates(points, labels, gains, jnp.where(clusters.idle, 0, losses))


def perturb_clusters(
    clusters: Clusters,
    candidates: RelocationCandidates,
    move_index: Int[Array, ""],
    uniforms: Float[Array, " u"],
) -> Clusters:
    """Generate start `move_index`. Odd moves jitter, and even moves alternately swap and reseed.

    A swap relocates a centre with a low removal cost to a candidate with a high gain. A jitter
    perturbs all the centres, to escape optima that differ in a few rows. A reseed moves some
    centres to random rows. `uniforms` come from `draw_move_uniforms`.
    """
    k = len(clusters.centers)
    candidate_indices, center_noise, gain_noise, (jitter_exponent, _) = lax.split(
        uniforms, (k, k, CANDIDATE_COUNT, 2)
    )
    move_type = jnp.where(clusters.idle.any(), 0, jnp.where(move_index & 1, 1, move_index & 3))
    candidate_indices = (candidate_indices * CANDIDATE_COUNT).astype(jnp.int32)

    # The first swap has the best estimated gain and loss. Later swaps add noise to both.
    noise_scale = (move_index > 0).astype(center_noise.dtype)
    removed_index = jnp.where(
        clusters.active, candidates.losses / (1 - noise_scale * center_noise) ** 2, jnp.inf
    ).argmin()
    target_index = (candidates.gains * (1 - noise_scale * gain_noise)).argmax()
    is_reseeded = center_noise <= jnp.maximum(
        jnp.where(clusters.active, center_noise, 1).min(), 1 / k
    )
    is_relocated = (
        jnp.where(
            move_type == 0,
            np.arange(k, dtype=np.int32) == removed_index,
            is_reseeded & (move_type == 2),
        )
        & clusters.active
    )
    candidate_indices, is_relocated = materialize_array(
        (jnp.where(move_type == 0, target_index, candidate_indices), is_relocated)
    )

    points, labels = take_rows((candidates.points, candidates.owners), candidate_indices, Shards())
    # The jitter ranges from the effect of a few rows on a centre to the width of the cluster.
    # A power would take five times as long to compile as `exp` and `log`.
    min_jitter_scale = jnp.minimum(10 / clusters.sizes.max(), 0.03)
    jitter = (
        (move_type == 1)
        * jnp.exp(jitter_exponent * jnp.log(min_jitter_scale))
        * (points - take_clipped(clusters.centers, labels))
    )
    source_indices = jnp.where(is_relocated, labels, np.arange(k, dtype=np.int32))
    moved = take_rows(clusters, source_indices, Shards())
    return moved.copy_with(
        centers=jnp.where(is_relocated[:, None], points, clusters.centers + jitter)
    )
