"""The best optimum far from the best one, and whether another sample could prefer it."""

from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._numerics.kernels.reductions import sum_together
from jaxdiscrim._trimming.concentration import Run
from jaxdiscrim._trimming.criterion import Criterion
from jaxdiscrim._trimming.rows import Rows

_MAX_Z_SCORE = 2.5
# A bound on the standard deviation of a row's cost difference, relative to `Criterion.scale`.
_MAX_COST_DEVIATION = 4


class Rival(Pytree):
    """A distant local optimum whose objective is within sampling noise of the best.

    Attributes:
        centers: Its centres, in any order. Those of the fit if there is no such optimum.
        z_score: The gap between the two objectives in standard errors, or infinity if none is
            below 2.5.
    """

    centers: Float[Array, "k p"]
    z_score: Float[Array, ""]

    @property
    def exists(self) -> Bool[Array, ""]:
        return self.z_score < _MAX_Z_SCORE

    def describe(self) -> str:
        """A sentence for the summary of a fit."""
        return (
            f"A distant optimum is only {self.z_score:.2g} standard errors worse, so another "
            "sample could give these centres instead:"
        )


@runtime_checkable
class SupportsRival(Protocol):
    """A fit whose search looked for a competing optimum."""

    @property
    def rival(self) -> Rival | None: ...


def find_rival_index(
    criterion: Criterion, best: Run, runs: Run, is_ended: Bool[Array, " m"]
) -> Int[Array, ""]:
    """The index of the best of the ended `runs` that are distant from `best`, or 0 if none is."""
    is_distant = jax.vmap(lambda run: _is_distant(criterion, best, run))(runs)
    is_eligible = is_ended & is_distant & (runs.objective < jnp.inf)
    return jnp.where(is_eligible, runs.objective, jnp.inf).argmin()


def assess_rival(criterion: Criterion, rows: Rows, best: Run, searched: Run) -> Rival:
    """Test `searched.rival`, which may come from a subsample, against `best` on all the rows."""
    rival, sample = searched.rival, rows.sample
    assert rival is not None
    trimmed_share = jnp.asarray(rows.n_trimmed, best.objective.dtype) / sample.size

    def compute_row_terms(run: Run) -> Float[Array, " n"]:
        """Terms that sum to the objective, to second order in the error of the threshold."""
        # Stored, so that both runs use one kernel.
        assignments = materialize_array(criterion.assign(materialize_array(run.clusters), rows))
        costs = jnp.minimum(assignments.costs, run.threshold)
        refund = jnp.where(trimmed_share > 0, trimmed_share * run.threshold, 0)
        return costs - refund + (1 - trimmed_share) * criterion.baseline(run.clusters)

    def compute_z_score() -> Array:
        gaps = jnp.where(
            sample.row_weights > 0, compute_row_terms(rival) - compute_row_terms(best), 0
        )
        weighted_gaps = sample.row_weights * gaps
        total, squares = rows.shards.sum(sum_together((weighted_gaps, weighted_gaps * gaps), 0))
        return jnp.maximum(total, 0) * lax.rsqrt(squares - total**2 / sample.size)

    size = searched.clusters.sizes.sum()
    max_noise = _MAX_COST_DEVIATION * criterion.scale(searched.objective, size) * lax.rsqrt(size)
    is_close = rival.objective - searched.objective < _MAX_Z_SCORE * max_noise
    infinity = jnp.full_like(best.objective, jnp.inf)
    if best is not searched:  # The refinement may have moved to the rival.
        is_close &= _is_distant(criterion, best, rival)
    z_score = lax.cond(is_close, compute_z_score, lambda: infinity)
    exists = z_score < _MAX_Z_SCORE
    centers = jnp.where(exists, rival.clusters.centers, best.clusters.centers)
    centers = jnp.where(jnp.isfinite(centers), centers, centers[0]) + rows.origin
    return Rival(centers, jnp.where(exists, z_score, infinity))


def _is_distant(criterion: Criterion, best: Run, other: Run) -> Bool[Array, ""]:
    """Whether a centre of either run is over one standard deviation from all those of the other."""
    is_used, is_other_used = best.clusters.sizes > 0, other.clusters.sizes > 0
    offsets = other.clusters.centers.T - best.clusters.centers[..., None]
    is_near = criterion.compute_separations(best.clusters, best.objective, offsets) <= 1
    is_near &= is_used[:, None] & is_other_used
    return (is_used & ~is_near.any(axis=1)).any() | (is_other_used & ~is_near.any(axis=0)).any()
